import json
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp

import maskloom as ml
from tests import toy
from tests.compatibility.test_stored import V1, digest, loader_for
from tests.toy import fingerprints

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def mixed(names):
    return ml.Loader(ml.Mix({name: (toy.sample(12, seed=len(name)), 1) for name in names}), 32, 4)


def load_as_object(loader, folder):
    dcp.load({"loader": loader}, checkpoint_id=folder)


def load_as_dict(loader, folder):
    state = {"run": {"loader": loader.state_dict()}}
    dcp.load(state["run"], checkpoint_id=folder)
    loader.load_state_dict(state["run"]["loader"])


@pytest.mark.parametrize("load", [load_as_object, load_as_dict])
def test_parts_come_and_go_as_they_do_through_json(tmp_path, load):
    state = None
    for number, names in enumerate((["a", "b.1"], ["a", "b.1", "cc"], ["cc"], ["a", "b.1"])):
        loader, twin = mixed(names), mixed(names)
        if state:
            load(loader, tmp_path / str(number - 1))
            twin.load_state_dict(json.loads(state))
        assert fingerprints(islice(loader, 5)) == fingerprints(islice(twin, 5))
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / str(number))
        state = json.dumps(twin.state_dict())
        assert json.dumps(loader.state_dict()) == state


@pytest.mark.parametrize("case", ["whole/nsp/token", "mix/packed sentences/word"])
def test_a_checkpoint_of_release_1_loads(tmp_path, case):
    saved, loader = json.loads((V1 / "streams.json").read_text()), loader_for(case)
    dcp.save({"loader": saved["states"][case.rsplit("/", 1)[0]]}, checkpoint_id=tmp_path)
    load_as_object(loader, tmp_path)
    assert digest(loader) == saved["digests"][case]
