"""Reads inputs as a build does, up to the tokenizer."""

from maskloom.inputs.documents import Documents, parse
from maskloom.inputs.find_inputs import find_inputs
from maskloom.inputs.reading import Reading


def read(inputs, size=1 << 20, **options):
    reading, whole = Reading(**options), Documents()
    for each in find_inputs(inputs, reading):
        for excerpt in each.excerpts(reading, size):
            found = parse(excerpt, reading)
            for name in ("texts", "lines", "ids", "skips"):
                getattr(whole, name).extend(getattr(found, name))
    return whole


def excerpts(inputs, **options):
    reading = Reading(**options)
    return [excerpt for each in find_inputs(inputs, reading) for excerpt in each.excerpts(reading, 1 << 20)]


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
