import sys
import types

import pytest

from jaxgtd.sweeps import fingerprint as fingerprints
from jaxgtd.sweeps.fingerprint import fingerprint

PRELUDE = "import argparse, dataclasses, functools, pathlib, types, jax, xarray\n"


def of(source, name="mine", **given):
    exec(PRELUDE + source, scope := {"__name__": name, **given})
    return fingerprint(scope["f"])


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return 7",
        "def f(x=7): return x",
        "g = 7\ndef f(): return [g for _ in range(2)]",
        "g = argparse.Namespace(gain=7)\ndef f(): return g.gain",
        "g = types.SimpleNamespace(gain=7)\ndef f(): return g.gain",
        "g = pathlib.Path('7')\ndef f(): return g",
        "g = jax.random.key(7)\ndef f(): return g",
        "g = xarray.Dataset({'a': 7})\ndef f(): return g",
        "g = jax.jit(lambda: 7)\ndef f(): return g()",
        "class f:\n @functools.cached_property\n def g(self): return 7",
        "class f:\n @staticmethod\n def g(): return 7",
        "@dataclasses.dataclass(slots=True)\nclass F:\n gain: float = 7\nf = F()",
        "@dataclasses.dataclass\nclass F:\n notes: float\nf = F(7)",
    ],
)
def test_whatever_code_reads_is_part_of_it(source):
    assert of(source, __name__) == of(source, __name__) != of(source.replace("7", "8"), __name__)


@pytest.mark.parametrize(
    "body", ["return pack.inner.G", "from pack.inner import G; return G", "from .inner import G"]
)
def test_a_users_modules_are_followed(monkeypatch, body):
    pack, inner = types.ModuleType("pack"), types.ModuleType("pack.inner")
    pack.inner, pack.__path__, found = inner, [], set()
    monkeypatch.setitem(sys.modules, "pack", pack)
    monkeypatch.setitem(sys.modules, "pack.inner", inner)
    for inner.G in (1, 1, 2):
        found.add(of(f"def f(): {body}", pack=pack, __package__="pack"))
    assert len(found) == 2


def test_an_installed_package_counts_by_its_sources(tmp_path, monkeypatch):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "__init__.py").write_text("def f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fingerprints, "_INSTALLED", (str(tmp_path),))
    found = set()
    for text in ("G = 1", "G = 1", "G = 2"):
        (tmp_path / "theirs" / "helper.py").write_text(text)
        fingerprints._sources.cache_clear()
        found.add(of("from theirs import f"))
    del sys.modules["theirs"]
    assert len(found) == 2


def test_what_code_does_not_read_is_no_part_of_it():
    plain = of("steps = 1\ndef f(state): return state.steps + 1")
    reworded = 'steps = 2\ndef f(state):\n """Count."""\n # One more.\n return state.steps + 1'
    assert of(reworded, name="__main__") == plain
