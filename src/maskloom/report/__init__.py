"""Looking at data: measured statistics, what looks wrong in them, and a page that shows both."""
