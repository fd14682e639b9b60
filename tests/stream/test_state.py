import gc

import numpy as np
import pytest

import maskloom as ml
from tests import toy


def loader(rows):
    return ml.Loader(toy.sample(12), 32, 4, rows=rows)


def test_an_option_that_came_later_adds_no_key_and_is_refused_by_name():
    plain, changed = loader(ml.Sentences(ends="fixed")), loader(ml.Sentences(ends="document"))
    assert changed.state_dict()["settings"]["rows"].keys() == plain.state_dict()["settings"]["rows"].keys()
    changed.load_state_dict(changed.state_dict())
    with pytest.raises(ml.StateError, match=r"rows\.ends was 'fixed' and is now 'document'"):
        changed.load_state_dict(plain.state_dict())
    with pytest.raises(ml.StateError, match=r"rows\.ends was 'document' and is now 'fixed'"):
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
