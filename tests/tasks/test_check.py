"""`check` reports each common error in a task as one line, with its source location and a hint."""

import re

import pytest

from mjx_rwtq.sim.backends import mjx_features
from support import write_cart

REWARD = '{"miss": -abs(data.qpos[0] - before.memory["goal"]), "effort": -0.01 * action[0] ** 2}'
OBSERVATION = 'jnp.concatenate([data.qpos - memory["goal"], self.sensor(data, "speed")])'


def make_next_memory_edit(expression):
    return (
        "    def observe(self",
        f"    def next_memory(self, memory, *_):\n        return {expression}\n\n    def observe(self",
    )


ERROR_CASES = {
    "syntax": (("class Cart(Task):", "class Cart(Task)"), r"SyntaxError.*line 8"),
    "import": (("import numpy as np", "import numpie"), r"cart.py line 3.*numpie"),
    "class name": (("class Cart(", "class Carts("), r"'Cart'; did you mean 'Carts'"),
    "base class": (("Cart(Task)", "Cart"), r"not a task; derive it from"),
    "method": (("def reward(", "def rewards("), r"Cart in cart.py does not implement reward"),
    "no model": (('    model_file = "cart.xml"\n', ""), r"names no model; add model_file"),
    "model file": (('"cart.xml"', '"kart.xml"'), r"kart.xml.*relative to the file that names them"),
    "xml": (('mass="1"', 'weight="1"'), r"weight.*line 5"),
    "mesh": (("<worldbody>", '<asset><mesh file="wheel.stl"/></asset><worldbody>'), r"wheel.stl.*meshdir"),
    "range": ((' ctrlrange="-1 1"', ""), r"'push' has no control range.*ctrlrange"),
    "keyframe": (('keyframe = "parked"', 'keyframe = "park"'), r"keyframe 'park'; did you mean 'parked'"),
    "frame skip": (("frame_skip = 5", "frame_skip = 0.05"), r"Cart.frame_skip must be a positive integer"),
    "sensor name": (('data, "speed"', 'data, "sped"'), r"Cart.observe failed at cart.py line 22.*'speed'"),
    "branch": (
        (REWARD, "1.0 if data.qpos[0] > 0 else 0.0"),
        r"Cart.reward cannot be traced.*line 28; use jnp.where",
    ),
    "numpy": ((REWARD, "np.exp(data.qpos[0])"), r"line 28; use jax.numpy instead of numpy"),
    "float": ((REWARD, "float(data.qpos[0])"), r"line 28; keep values as arrays"),
    "no return": (("return " + REWARD, "pass"), r"Cart.reward.*it is None"),
    "reward shape": ((REWARD, "data.qpos"), r"Cart.reward returns a result of shape \(1,\).*a scalar"),
    "term shape": (("action[0]", "action"), r"term 'effort' of shape \(1,\).*jnp.sum"),
    "not finite": (
        ("-0.01 * action[0] ** 2", "jnp.log(action[0])"),
        r"reward \(line 27\).*'effort' that is nan.*guard",
    ),
    "NaN observation": (
        (OBSERVATION, "jnp.array([1, jnp.sqrt(-data.qpos[0])])"),
        r"observe \(line 21\).*nan at index 1",
    ),
    "infinite privileged observation": (
        ('memory["load"][None]', "data.qpos / 0"),
        r"observe_for_critic \(line 24\).*inf at index 0",
    ),
    "observation shape": (
        (OBSERVATION, "data.xpos"),
        r"Cart.observe returns a result of shape \(2, 3\).*jnp.ravel",
    ),
    "index": (
        ("data.qpos[0]", "data.qpos[1]"),
        r"Cart.reward uses an index out of bounds at cart.py line 28",
    ),
    "field": (("data.qpos[0]", "data.q_pos[0]"), r"'q_pos'; did you mean 'qpos'"),
    "named access": (
        ("data.qpos[0]", 'data.body("cart").xpos[0]'),
        r"data.body\(...\) is not available in MJX; index",
    ),
    "contacts": (("data.qpos[0]", "data.contact.dist[0]"), r"data.contact differs.*<touch>"),
    "qpos shape": (
        ("memory=memory,", "memory=memory, qpos=jnp.zeros(3),"),
        r"qpos of shape \(3,\).*shape \(1,\)",
    ),
    "parameter": (('"body_mass"', '"mass"'), r"'mass'; did you mean 'body_mass'"),
    "parameter shape": (("load * self.model.body_mass", "load"), r"body_mass of shape \(\).*shape \(2,\)"),
    "memory": (make_next_memory_edit('memory | {"load": 1}'), r"next_memory changes.*float32.* to .*int32"),
    "unstable": (('gear="10"', 'gear="1e9"'), r"diverged in 16 of 16.*reduce the timestep"),
}


@pytest.mark.parametrize(("edit", "message"), ERROR_CASES.values(), ids=ERROR_CASES)
def test_check_reports_task_error_in_one_line(cli, edit, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("check", write_cart(tmp_path, edit))
    lines = [line for line in result.err.splitlines() if not re.search(r"(\.\.\.| took [\d.]+ s\.)$", line)]
    assert result.code == 2 and len(lines) == 1, result.err
    assert re.search(message, result.err), result.err
    assert {path.name for path in tmp_path.iterdir()} == {"cart.py", "cart.xml"}


def test_train_rejects_task_before_creating_run(cli, tmp_path):
    result = cli("train", write_cart(tmp_path, ERROR_CASES["not finite"][0]), "--run", tmp_path / "run")
    assert result.code == 2 and "'effort' that is nan" in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("robot.py", "as in robot.py:Robot"), ("robot.xml", "a Python file"), ("nowhere.py:Robot", "no file")],
)
def test_check_rejects_invalid_task_name(cli, name, message):
    result = cli("check", name)
    assert result.code == 2 and message in result.err


@pytest.mark.slow
def test_check_describes_valid_task(cli, tmp_path):
    report = cli("check", write_cart(tmp_path), "--json").json
    assert (report["observation_size"], report["critic_only_size"], report["action_size"]) == (2, 1, 1)
    assert (report["reward_terms"], report["randomized"]) == (["effort", "miss"], ["body_mass"])
    assert report["physics"] == "fused" and report["matches_mujoco"] and report["error_p90"] < 1e-5
    assert report["buffer_bytes"] == pytest.approx(5e5 * (4 * (3 + 1 + 1 + 3) + 2), rel=1e-3)
    assert "matches" in cli("check", "invertedpendulum", "--num-envs", 8).out


@pytest.mark.slow
def test_check_names_sensor_that_differs_and_falls_back_to_c_mujoco(cli, tmp_path, monkeypatch):
    """MJX's force sensor omits a tendon's force. The comparison finds that without a feature rule."""
    monkeypatch.setattr(mjx_features, "require_supported", lambda model: None)
    tendon = '<tendon><spatial stiffness="9"><site site="hook"/><site site="eye"/></spatial></tendon>'
    edits = [
        ("<worldbody>", '<worldbody><site name="hook" pos="0 0 1"/>'),
        ("</body>", '<site name="eye"/></body>'),
        ("<actuator>", f"{tendon}<actuator>"),
        ('<jointvel name="speed" joint="rail"/>', '<force name="speed" site="eye"/>'),
    ]
    task = write_cart(tmp_path, *edits)
    report = cli("check", task, "--physics", "jax", "--json").json
    assert report["error_p90"] < 1e-5 and not report["matches_mujoco"]
    assert report["differing_values"] == ["observation[1]", "observation[3]"]
    report = cli("check", task, "--json").json
    assert report["physics"] == "mujoco" and report["matches_mujoco"]
    assert "observation[1]" in report["physics_note"]
