import gc
from dataclasses import dataclass

import numpy as np
import pytest

import maskloom as ml
from tests import toy


@dataclass(frozen=True, kw_only=True)
class Sentences(ml.Sentences):
    """As a later release might have it."""

    novelty: int = 7


def loader(rows):
    return ml.Loader(toy.sample(12), 32, 4, rows=rows)


def test_a_new_option_at_its_default_changes_no_state():
    old, new = loader(ml.Sentences()), loader(Sentences())
    old.seek(8)
    new.load_state_dict(old.state_dict())
    assert new.state_dict() == old.state_dict()


def test_a_new_option_that_is_set_adds_no_key_and_is_refused_by_name():
    plain, changed = loader(Sentences()), loader(Sentences(novelty=8))
    assert changed.state_dict()["settings"]["rows"].keys() == plain.state_dict()["settings"]["rows"].keys()
    changed.load_state_dict(changed.state_dict())
    with pytest.raises(ml.StateError, match=r"rows\.novelty was 7 and is now 8"):
        changed.load_state_dict(loader(ml.Sentences()).state_dict())
    with pytest.raises(ml.StateError, match=r"rows\.novelty was 8 and is now 7"):
        plain.load_state_dict(changed.state_dict())


def test_a_setting_that_a_state_lacks_is_at_its_default():
    state = loader(None).state_dict()
    del state["settings"]["shuffle_window"]
    loader(None).load_state_dict(state)
    with pytest.raises(ml.StateError, match="shuffle_window was 1024 and is now 2"):
        ml.Loader(toy.sample(12), 32, shuffle_window=2).load_state_dict(state)


@pytest.mark.parametrize("parts", [3, [3], [["a", 1]], {"a": 3}, [["a", "x", "", ""]]])
def test_a_damaged_list_of_parts_is_a_state_error(parts):
    mixed = ml.Loader(ml.Mix({"a": (toy.sample(12), 1)}), 32)
    with pytest.raises(ml.StateError, match="damaged"):
        mixed.load_state_dict({**mixed.state_dict(), "parts": parts})


@pytest.mark.parametrize("as_mix", [False, True])
def test_selected_rows_hold_the_memory_that_they_point_into(as_mix):
    def maker():
        corpus = ml.open(toy.sample(40, 4).path)
        data = ml.Mix({"a": (corpus, 1), "b": (corpus, 1)}) if as_mix else corpus
        return ml.Loader(data, 32, rows=ml.Chunks(across_documents=True), shuffle_window=1).row_maker

    selection = maker().stream.select(np.arange(40))
    gc.collect()  # its corpus is gone, and with it all maps that nothing else holds
    assert maker().make(selection).inputs.tolist() == maker().at(np.arange(40)).inputs.tolist()
