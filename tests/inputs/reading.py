"""Reads inputs as a build does, up to the tokenizer."""

from maskloom.inputs.documents import Documents
from maskloom.inputs.find_inputs import find_inputs
from maskloom.inputs.reading import Reading


def read(inputs, size=1 << 20, **options):
    reading, whole = Reading(**options), Documents()
    for each in find_inputs(inputs, reading):
        for chunk in each.chunks(reading, size):
            found = chunk.documents(reading)
            for name in ("texts", "lines", "ids", "skips"):
                getattr(whole, name).extend(getattr(found, name))
    return whole


def chunks(inputs, **options):
    reading = Reading(**options)
    return [chunk for each in find_inputs(inputs, reading) for chunk in each.chunks(reading, 1 << 20)]


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
