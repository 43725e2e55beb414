"""Ways to alter an input."""

import ast
import contextlib
import io
import itertools
import json
import pickle
import pickletools
import re

import atheris

EDGES = [0, 1, -1, 65, *(2**bits + by for bits in (16, 28, 31, 32, 40, 63, 64) for by in (-1, 0))]
ODD_JSON = [None, True, "", "x", "../x", "\0", "\ud800", 0.5, 1e999, 10**400, [], {}, [[]], *EDGES]


def altered(data, chance, is_json):
    """libFuzzer's own changes, and some that leave the syntax or a number in one piece."""
    way = 0 if is_json else chance.random()
    for alter in (_in_json, _in_a_pickle, _in_an_npy_header) if way < 0.8 else ():
        with contextlib.suppress(Exception):  # the data is not of that kind, or no longer
            return alter(data, chance)
    if way < 0.15 and (numbers := list(re.finditer(rb"[0-9]+", data))):
        start, end = chance.choice(numbers).span()
        return data[:start] + b"%d" % chance.choice(EDGES) + data[end:]
    if way < 0.4 and data:
        at, width = chance.randrange(len(data)), chance.choice([1, 2, 4, 8])
        number = chance.choice([*EDGES, chance.randrange(256)]) % 256**width
        return data[:at] + number.to_bytes(width, "little") + data[at + width :]
    return atheris.Mutate(data, len(data) + (64 if way < 0.7 or not data else 0))


def _in_json(data, chance):
    if data[7:9] == b"\0{":  # safetensors
        end = 8 + int.from_bytes(data[:8], "little")
        text = _in_json(data[8:end], chance)
        return len(text).to_bytes(8, "little") + text + data[end:]
    nodes, slots = [tree := json.loads(data)], []
    for node in nodes:
        if isinstance(node, dict | list):
            keys = list(node) if isinstance(node, dict) else range(len(node))
            slots += [(node, key) for key in keys]
            nodes += [node[key] for key in keys]
    node, key = chance.choice(slots)
    if (way := chance.random()) < 0.15:
        del node[key]
    elif way < 0.55:  # what another record has under this key is likely to be accepted
        fellows = [other[key] for other, its in slots if its == key]
        fellows += [its for _, its in slots if isinstance(its, str) and isinstance(node[key], str)]
        node[key] = json.loads(json.dumps(chance.choice(fellows)))
    elif way < 0.75 and type(node[key]) is int:
        node[key] = chance.choice([*EDGES, node[key] + 1, node[key] - 1, 2, 3])
    else:
        node[key] = json.loads(json.dumps(chance.choice(chance.choice([ODD_JSON, nodes]))))
    return json.dumps(tree).encode()


def _in_a_pickle(data, chance):
    """Pops what some step has made, and pushes another value: an odd one, or an earlier one."""
    assert data[:1] == pickle.PROTO
    steps, stream = [], io.BytesIO(data)
    with contextlib.suppress(ValueError):  # the legacy layout has several, and then values
        while True:
            steps += pickletools.genops(stream)
    ends = [end for (step, *_), (*_, end) in itertools.pairwise(steps) if step.stack_after]
    at, odd = chance.choice(ends), _odd_python(chance)
    memos = [number for step, number, start in steps if step.name == "BINPUT" and start < at]
    value = pickletools.optimize(pickle.dumps(odd, 3))[2:-1]
    if memos and chance.random() < 0.4:
        value = pickle.BINGET + bytes([chance.choice(memos)])
    return data[:at] + pickle.POP + value + data[at:]


def _in_an_npy_header(data, chance):
    assert data.startswith(b"\x93NUMPY\x01")
    end = 10 + int.from_bytes(data[8:10], "little")
    header, key = ast.literal_eval(data[10:end].decode()), chance.choice(["descr", "shape"])
    descr = chance.choice("<>|") + chance.choice("biufcVSUOM") + str(chance.choice([0, 1, 2, 8]))
    header[key] = chance.choice([_odd_python(chance), descr, [("a", descr, _odd_python(chance))]])
    text = ascii(header).encode()
    return data[:8] + len(text).to_bytes(2, "little") + text + data[end:]


def _odd_python(chance):
    shape = tuple(
        chance.choice([0, 1, 2, chance.choice(EDGES)]) for _ in range(chance.randrange(4))
    )
    return chance.choice([shape, chance.choice([*ODD_JSON, b"x", {1: 2}, ((),), 1 << 20_000])])
