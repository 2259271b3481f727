import json
import os
import pickle
import struct
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given

import jsc
from jsc import storage
from tests.damage import damaged, many

VERSION_1 = Path(__file__).parent / "files/model-v1.safetensors"
MODEL = jsc.Model(
    np.float32([[1, 0, 0.5], [0, 1, -0.5]]),
    np.float32([[1, -1], [2, -2], [3, -3]]),
    np.float32([0.25, -0.25]),
    np.float32([0.125, 0.25, 0.5]),
    positive=True,
    l2=0.1,
)
METADATA = {"classes": ["chat", "éléphant"], "seed": 7}


def assert_same(model, expected):
    assert jax.tree.structure(model) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


@pytest.fixture
def path(tmp_path):
    storage.save(MODEL, path := tmp_path / "new folder/model.safetensors", METADATA)
    return path


@pytest.mark.parametrize(
    "changes",
    [
        {"lam": 0.2, "positive": False, "l2": 0},
        {"lam": jnp.float32(0.2)},
        {"dictionary": np.asfortranarray(MODEL.dictionary), "bias": MODEL.bias[::-1]},
        {"dictionary": MODEL.dictionary.astype(jnp.bfloat16)},
    ],
)
def test_round_trip(path, changes):
    storage.save(model := MODEL.replace(**changes), path)
    assert_same(storage.load(path), model)
    assert storage.load_metadata(path) == {}
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["weights"], model.weights)


@pytest.mark.parametrize("x64", [False, True])
def test_float64_keeps_every_bit(path, x64):
    storage.save(model := MODEL.replace(dictionary=np.float64(MODEL.dictionary) / 3), path)
    with jax.enable_x64(x64):
        loaded = storage.load(path)
    assert_same(loaded, model)
    assert isinstance(loaded.dictionary, jax.Array) == x64


def test_version_1_still_opens():
    assert_same(storage.load(VERSION_1), MODEL)
    assert storage.load_metadata(VERSION_1) == METADATA


def test_metadata_may_hold_arrays(path):
    storage.save(MODEL, path, {"accuracy": jnp.float32(0.5), "classes": np.arange(2)})
    assert storage.load_metadata(path) == {"accuracy": 0.5, "classes": [0, 1]}


@pytest.mark.parametrize(
    "model, metadata, message",
    [
        (MODEL.replace(weights=MODEL.weights * np.nan), None, "weights must be finite"),
        (MODEL.replace(weights=MODEL.weights.T), None, "weights must be"),
        (MODEL.replace(lam=-1.0), None, "lam"),
        (MODEL.params, None, "jsc.Model"),
        (MODEL, {"a": {1, 2}}, "JSON"),
        (MODEL, "a note", "must be a dict"),
    ],
)
def test_a_refused_save_keeps_the_old_file(path, model, metadata, message):
    with pytest.raises((TypeError, ValueError), match=message):
        storage.save(model, path, metadata)
    assert_same(storage.load(path), MODEL)


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        storage.save(MODEL.replace(lam=1.0), path)
    assert_same(storage.load(path), MODEL)
    assert list(path.parent.iterdir()) == [path]


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda good: b"", "truncated"),
        (lambda good: good[:-1], "truncated"),
        (lambda good: good[:-1] + bytes([good[-1] ^ 1]), "checksum"),
        (lambda good: good.replace(b"true", b"null"), "checksum"),
        (lambda good: good.replace(b'version":"1"', b'version":"2"'), "version 2, newer.*Upgrade"),
        (lambda good: pickle.dumps(MODEL.params), "not a jsc model"),
        (lambda good: safetensors.numpy.save(MODEL.params), "not a jsc model"),
        (lambda good: VERSION_1.with_stem("checkpoint-v1").read_bytes(), "'jsc checkpoint'"),
        (lambda good: struct.pack("<Q", 2**60) + good[8:], "limit is 100 MB"),
        (
            lambda good: with_header(
                {"bias": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}
            ),
            r"limit is.*file's own \d+ bytes",
        ),
    ],
)
def test_bad_files(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    for read in (storage.load, storage.load_metadata):
        with pytest.raises(ValueError, match=message):
            read(path)


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        storage.load(tmp_path / "nothing")


@many
@given(content=damaged(VERSION_1.read_bytes()))
def test_damaged_file_is_refused_or_unchanged(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "model").write_bytes(content)
    try:
        model = storage.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert_same(model, MODEL)
        assert storage.load_metadata(path) == METADATA
