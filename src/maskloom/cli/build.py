"""`maskloom build`."""


def build(inputs: str, output: str, tokenizer: str) -> None:
    """Tokenize text into a corpus."""
    import maskloom as ml

    print(ml.build(inputs, output, tokenizer=tokenizer))
