"""FASTA: a line that starts with ">" names the sequence on the lines below it."""

import io
import re
from collections.abc import Iterator
from typing import IO

from maskloom.inputs.fields import Row, row_of
from maskloom.inputs.input_chunks import Gatherer, InputChunk
from maskloom.inputs.readers.input_format import FileStart, InputFormat, OpenFile
from maskloom.inputs.reading import CONTAINER, BadRecord, Reading

_SUFFIXES = (".fasta", ".fa", ".fna", ".faa", ".ffn", ".frn", ".fas", ".fsa", ".mfa", ".mpfa", ".pep", ".a2m", ".a3m")
_START = re.compile(r"([;#].*\n\s*)*>")
_RESIDUES = re.compile(r"[A-Za-z*.-]*")
_NO_WORD = re.compile(r"[A-Za-z]{30}|[A-Z]{15}|^[ACGTUNacgtun]{8,}$")
_UNLIKE_A_WORD = re.compile(r"[A-Za-z]{20}|^[ACGTUNacgtun]{4,}$")
_QUOTATION = re.compile(r">[\s>]|.*[?!:]$")


def _is_likely(start: FileStart) -> bool:
    """Quoted mail and Markdown start with ">" too, but their other lines have spaces, punctuation or short words."""
    if not _START.match(start.head):
        return False
    lines = [line.strip() for line in start.head.split("\n")]
    sequences = [line for line in lines if line and line[0] not in ">;#"]
    if start.suffix in _SUFFIXES:  # Persian text ends in ".fa" as well
        return sum(bool(_RESIDUES.fullmatch(line.replace(" ", ""))) for line in sequences) * 2 > len(sequences)
    if not sequences or not all(map(_RESIDUES.fullmatch, sequences)):
        return False
    headers = [line for line in lines if line.startswith(">")]
    if any(map(_NO_WORD.search, sequences)):
        return True
    peptides = len(sequences) > 1 and all(map(str.isupper, sequences))
    return not any(map(_QUOTATION.match, headers)) and (peptides or any(map(_UNLIKE_A_WORD.search, sequences)))


def _chunks(file: OpenFile) -> Iterator[InputChunk]:
    sequences = _sequences(io.BufferedReader(file.stream), file.reading.max_document_bytes)
    return Gatherer(file.name, file.reading).chunks(sequences, _row, file.chunk_bytes)


def _row(named: tuple[bytes, bytearray], reading: Reading) -> Row:
    header, sequence = named
    record = {"id": header.decode(errors="backslashreplace"), "text": sequence.decode()}
    text, _, kept = row_of(record, reading)
    return text, record["id"], kept


def _sequences(stream: IO[bytes], limit: int) -> Iterator[tuple[int, tuple[bytes, bytearray]]]:
    """Each header's line and text, and its sequence, of which no more is held than shows it to be past `limit`."""
    first, header, sequence, number = 0, b"", bytearray(), 1
    while line := stream.readline(limit + (1 << 20)):
        if line.startswith(b">"):
            if first:
                yield first, (header, sequence)
            first, header, sequence = number, line[1:].strip(), bytearray()
        elif first:
            if len(sequence) <= limit and not line.startswith(b";"):
                sequence += line.translate(None, b" \t\r\n")
        elif line.strip() and not line.startswith((b";", b"#")):
            raise BadRecord(CONTAINER, 'this is not FASTA, which starts with ">". Name its real --format.')
        number += line.endswith(b"\n")
    if first:
        yield first, (header, sequence)


FASTA = InputFormat(title="FASTA", chunks=_chunks, is_likely=_is_likely)
