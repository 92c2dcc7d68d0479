import pytest
import typer

import hsinet
from hsinet.cli import app

COMMANDS = typer.main.get_command(app).commands
FLAGS = [
    (name, flag)
    for name, command in COMMANDS.items()
    for flag in command.params
    if flag.param_type_name == "option" and not flag.is_flag
]


@pytest.mark.parametrize("command", COMMANDS)
def test_only_a_repeatable_flag_may_be_given_twice(cli, command):
    flags = [flag for name, flag in FLAGS if name == command]
    assert flags
    for flag in flags:
        done = cli(command, flag.opts[0], "1", f"{flag.opts[0]}=2", "--help")
        assert done.status == (0 if flag.multiple else 2), flag.opts
        assert (f"{flag.opts[0]} takes one value" in done.err) != flag.multiple


def test_a_value_that_looks_like_its_flag_is_no_repeat(cli):
    assert cli("train", "--group", "--group", "--help").status == 0


@pytest.mark.parametrize(
    "command", [name for name in COMMANDS if any(word.nargs == -1 for word in COMMANDS[name].params)]
)
def test_a_setting_given_twice_is_refused(cli, command):
    done = cli(command, "run", "table.csv", "seed=1", "model=pls", "++seed=2")
    assert done.status == 2
    assert "seed is set twice: seed=1 and ++seed=2" in done.err


@pytest.fixture(scope="module")
def runs(trial_table):
    return {
        target: hsinet.train(trial_table, target, overrides=["model=pls"]) for target in ("lignin", "grade")
    }


@pytest.mark.parametrize(
    ("target", "source", "out", "flag"),
    [
        *(
            ("lignin", "new.csv", "p.csv", flag)
            for flag in ("white", "dark", "mask", "centroids", "group", "block", "sheet")
        ),
        *(
            ("lignin", "cube.hdr", "map.hdr", flag)
            for flag in ("level", "group", "block", "id", "join", "sheet")
        ),
        ("grade", "new.csv", "p.csv", "level"),
    ],
)
def test_predict_refuses_a_flag_that_cannot_apply(runs, trial_table, tmp_path, target, source, out, flag):
    trial_table.to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(hsinet.InputError, match=f"^--{flag} "):
        hsinet.predict(
            runs[target],
            tmp_path / source,
            out=tmp_path / out,
            **{flag: 0.9 if flag == "level" else "family"},
        )
    assert not (tmp_path / out).exists()
