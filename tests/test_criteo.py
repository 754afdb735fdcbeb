"""The Criteo readers, on files written here, and the table made from them."""

import gzip
import re

import numpy as np
import pytest

from offpolicy_nb import LogError
from offpolicy_nb.data.criteo import read_criteo
from offpolicy_nb.experiments.criteo import read_open_bandit
from offpolicy_nb.experiments.runner import reproduce


def written(form, n=3, seed=0):
    """A uniform logger's impressions, whose displayed product has feature 2 at 77."""
    rng, lines = np.random.default_rng(seed), []
    for i in range(n):
        m, click = 2 + i % 3, int(i % 3 == 0)
        mark = ["2:77"] + ["2:1"] * (m - 1)
        tokens = [f"{x} {rng.integers(11, 20)}:1 30:1 30:1" for x in mark]
        if form == "challenge":
            label, inverse = (0.001, m) if click else (0.999, 10 * m)
            lines += [f"{i} |l {label} |p {inverse}|f {tokens[0]}"]
            lines += [f"{i} |f {t}" for t in tokens[1:]]
        else:
            lines += [f"example {i}: ab {click} {1 / m} 1 {m} 1:300 3:{i % 2}"]
            lines += [f"0 exid:{i} {t}" for t in tokens]
    return "\n".join(lines) + "\n"


def read(tmp_path, content, name="log.txt", **options):
    raw = content.encode() if isinstance(content, str) else content
    (tmp_path / name).write_bytes(raw)
    return read_criteo(tmp_path / name, **options)


both = pytest.mark.parametrize("form", ["challenge", "testbed"])


@both
def test_a_file_as_it_is_downloaded(form, tmp_path):
    raw = gzip.compress(written(form, 400).replace("\n", " \r\n").encode())
    log = read(tmp_path, raw, "log.txt.gz", limit=300)
    assert log.reward.tolist() == [1, 0, 0] * 100
    assert log.weight.tolist() == [1, 10, 10] * 100
    assert np.allclose(1 / log.propensity, [2, 3, 4] * 100)
    assert log.candidates.sum(axis=1).tolist() == [2, 3, 4] * 100
    shown = log.action_features[log.action_index]
    assert (shown[:, [2]].toarray() == 77).all()
    assert (shown.sum(axis=1) == 80).all()  # a repeated token counts twice
    first = np.mean(log.action_index == log.candidates.indptr[:-1])
    assert abs(first - log.propensity.mean()) < 4 * 0.5 / np.sqrt(300)


def test_banners_with_several_slots_are_left_out(tmp_path):
    slate = "example 9: ab 1 0.5 2 2 1:3\n1 exid:9 11:1\n0 exid:9 11:2\n"
    assert len(read(tmp_path, slate + written("testbed"))) == 3
    with pytest.raises(LogError, match="no impression with one slot"):
        read(tmp_path, slate)


@pytest.mark.parametrize(
    ("form", "old", "new", "line"),
    [
        ("challenge", "|p 30", "|p 3", 3),
        ("challenge", "0.999", "1", 3),
        ("challenge", "1 |l 0.999 |p 30", "1 ", 3),
        ("challenge", "2:1 ", "2:nan ", 2),
        ("testbed", "0.25", "0", 8),
        ("testbed", "0.25 1 4", "0.25 1 5", 8),
        ("testbed", "exid:1", "exid:7", 5),
    ],
)
def test_a_fault_names_its_line(form, old, new, line, tmp_path):
    with pytest.raises(LogError, match=f"log.txt, line {line} "):
        read(tmp_path, written(form).replace(old, new, 1))


@both
def test_damage_gives_a_log_or_names_a_line(form, tmp_path):
    rng, clean, messages = np.random.default_rng(0), written(form).encode(), []
    junk = [b"", b"\n", b" ", b"|", b":", b"-", b"\xff", b"\0", b"e999", b"9" * 5000]
    for _ in range(300):
        at, lost = rng.integers(len(clean)), rng.choice([0, 1, 5, 999])
        try:
            read(tmp_path, clean[:at] + junk[rng.integers(10)] + clean[at + lost :])
        except LogError as error:
            messages.append(str(error))
    assert messages and all(re.search(r"line \d", text) for text in messages)
    with pytest.raises(LogError, match="cannot be read"):
        read(tmp_path, gzip.compress(clean)[:-20], "cut.gz")


@both
def test_the_table_from_a_download(form, tmp_path):
    file = tmp_path / "mine.txt"
    file.write_text(written(form, 150))
    table = reproduce("criteo", "tiny", data=file, out=tmp_path).record["table"]
    table = table.set_index("policy")
    assert len(table) == 9 and set(table["log"]) == {"Criteo format"}
    assert abs(table.loc["Uniform", "gap"]) < 1e-6  # it is the logger
    assert table.loc["IML", "paired"] == 0


def test_the_open_bandit_sample(data_dir):
    log = read_open_bandit(data_dir, "men")
    assert (log.reward.sum(), log.action_features.shape) == (69, (34, 4))
