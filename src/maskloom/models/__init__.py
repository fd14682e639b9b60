"""All that knows a Hugging Face model. torch is imported only by the files that are given one."""
