"""A user's task, from its Python and XML files to an exported policy that needs neither."""

import base64
import json
import re
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.sim.wrappers.evaluation_env import make_evaluation_backend
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.user_code.source import TaskSource
from support import SMALL, read_checkpoint_arrays, write_cart

SETTINGS = SMALL | {
    "steps": 32_000,
    "eval_every": 8000,
    "eval_episodes": 8,
    "buffer_size": 8000,
    "gamma": 0.9,
    "update_ratio": 1 / 32,
    "batch_size": 64,
    "learning_rate": 0.01,
    "tau": 0.1,
}


@pytest.fixture(scope="module")
def train_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("my robot")
    return mjx_rwtq.train(**SETTINGS | {"task": write_cart(directory)}, run=directory / "run")


@pytest.fixture
def run(train_result, tmp_path):
    return shutil.copytree(train_result.run, tmp_path / "run")


@pytest.mark.slow
def test_custom_task_learns_on_kernel_and_logs_terms(train_result):
    assert (train_result.task, train_result.physics) == ("cart.py:Cart", "fused")
    assert train_result.best_return > -5  # Zero actions get about -16.
    last_row = read_rows(train_result.run / "metrics.jsonl")[-1]
    assert last_row["reward_miss"] < last_row["reward_effort"] < 0
    assert last_row["reward_miss"] + last_row["reward_effort"] == pytest.approx(
        last_row["episode_return"], rel=1e-4
    )


@pytest.mark.slow
def test_privileged_observation_reaches_only_critics(train_result):
    shapes = {name: array.shape for (_, name), array in read_checkpoint_arrays(train_result.run).items()}
    assert shapes["agent.actor.params.network.dense_0.kernel"] == (2, 16)
    assert shapes["agent.critic.params.dense_0.kernel"] == (3, 2 + 1 + 1, 16)


@pytest.mark.slow
def test_domain_randomization_matches_c_mujoco(tmp_path):
    name = write_cart(tmp_path)
    velocities = []
    reference = MjxVectorEnv(make_evaluation_backend(TaskSource.from_name(name).task), 4)
    for envs in mjx_rwtq.make_vec(name, 4), reference:
        assert envs.reset(seed=0)[0] in envs.observation_space
        np.testing.assert_allclose(envs.get_state()[0], 0.25, atol=0.01)
        steps = [envs.step(np.ones((4, 1))) for _ in range(32)]
        assert steps[0][1] == pytest.approx(steps[0][4]["reward_miss"] + steps[0][4]["reward_effort"])
        velocities.append([steps[index][0][:, 1] for index in (0, 31)])  # Each episode's first step.
    np.testing.assert_allclose(*velocities, atol=1e-5)
    assert np.std(velocities[0]) > 0.05 and len(np.unique(np.round(velocities[0], 4))) == 8


@pytest.mark.slow
def test_kernel_supports_noise_within_episode(tmp_path):
    task_name = write_cart(
        tmp_path,
        ('"load": load}', '"load": load, "key": key}'),
        (
            "    def observe(self",
            "    def next_memory(self, memory, data, action):\n"
            "        memory['key'], key = jax.random.split(memory['key'])\n"
            "        return memory | {'goal': jax.random.normal(key)}\n\n"
            "    def observe(self",
        ),
    )
    envs = mjx_rwtq.make_vec(task_name, 500, physics="fused")
    envs.reset(seed=0)
    first, second = (envs.step(np.zeros((500, 1)))[0][:, 0] for _ in range(2))
    assert first.std() == pytest.approx(1, abs=0.1) and abs(np.corrcoef(first, second)[0, 1]) < 0.15


@pytest.mark.slow
@pytest.mark.usefixtures("reuse_physics")
def test_commands_find_task_from_any_directory(cli, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = cli("eval", "run", "--sim", "both", "--episodes", 10, "--json").json
    assert results["mujoco"]["returns"] == pytest.approx(results["mjx"]["returns"], abs=1e-3)
    assert cli("play", "run", "--output", "cart.html", "--json").json["length"] == 30
    assert cli("bias", "run", "--states", 16, "--json").json["seeds"][0]["monte_carlo"]["mean"] < 0
    assert cli("report", "run", "--output", "report").code == 0
    assert (tmp_path / "report" / "cart.py-Cart-returns.png").exists()
    assert cli("train", "--run", "run", "--steps", 32_160, "--json").json["steps"] == 32_160


@pytest.mark.slow
def test_run_stores_no_path_and_cannot_execute_file(cli, train_result, run, tmp_path, monkeypatch):
    directory = train_result.run.parent
    assert not any(directory.name.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())

    monkeypatch.setenv("MJX_RWTQ_CACHE", str(tmp_path / "other cache"))
    monkeypatch.chdir(run)
    (run / "cart.py").write_text("open('ran', 'w')")
    config = run / "config.toml"
    config.write_text(config.read_text().replace("cart.py", str(run / "cart.py")))
    for command in ["eval", run], ["bias", run], ["train", "--run", run]:
        result = cli(*command)
        assert result.code == 2 and "DIRECTORY/cart.py:Cart" in result.err
    assert not (run / "ran").exists()
    result = cli("eval", run, "--task", f"{directory}/cart.py:Cart", "--episodes", 2, "--json")
    assert result.json["episodes"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "part"), [(("-0.01 *", "-0.02 *"), "code"), (('damping="2"', 'damping="3"'), "model")]
)
def test_changed_task_is_detected(edit, part, run, tmp_path, caplog):
    changed = write_cart(tmp_path, edit)
    with pytest.raises(InputError, match=f"the {part} of cart.py:Cart has changed.*--init-from"):
        mjx_rwtq.train(changed, run=run, steps=20_000)
    mjx_rwtq.evaluate(run, task=changed, episodes=1)
    assert f"the {part} of cart.py:Cart has changed since this policy" in caplog.text


def test_fingerprint_ignores_comments_and_location_but_not_imports(tmp_path):
    def load_source(directory, *edits, skip=5):
        import_edits = (
            ("import numpy as np", "from parts import timing"),
            ("frame_skip = 5", "frame_skip = timing.SKIP"),
        )
        source = TaskSource.from_name(write_cart(tmp_path / directory, *import_edits, *edits))
        (tmp_path / directory / "parts").mkdir(exist_ok=True)
        (tmp_path / directory / "parts" / "timing.py").write_text(f"SKIP = {skip}")
        assert source.task.frame_skip == skip
        return source

    fingerprint = load_source("a").fingerprint
    comment_edits = (
        ("Cart(Task):", "Cart(Task):  # Mine.\n    max_contacts = 9"),
        ("<worldbody>", "<worldbody> <!-- Mine. -->"),
    )
    assert load_source("b", *comment_edits).describe_changes(fingerprint) == ""
    assert load_source("c", skip=2).describe_changes(fingerprint) == "code"
    assert load_source("c", skip=10).task.home.xpos[1, 0] == 0.25


@pytest.mark.slow
def test_report_separates_task_versions(train_result, run, tmp_path):
    history = json.loads((run / "run.json").read_text())
    history["task"]["code"] = "edited"
    (run / "run.json").write_text(json.dumps(history))
    report = mjx_rwtq.report([train_result.run, run], tmp_path / "report")
    assert len(report["results"]) == 2 and "differ in task version" in report["warnings"][0]


@pytest.mark.slow
def test_html_page_has_meshes_and_ellipsoids(train_result, tmp_path):
    shapes = (
        ("<worldbody>", '<asset><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset><worldbody>'),
        (
            "</body>",
            '<geom type="mesh" mesh="m" mass="0"/><geom type="ellipsoid" size=".1 .2 .3" mass="0"/></body>',
        ),
    )
    mjx_rwtq.play(train_result.run, tmp_path / "page.html", task=write_cart(tmp_path, *shapes))
    (packed,) = re.findall(r'system = "([^"]+)"', (tmp_path / "page.html").read_text())
    _, mesh, ellipsoid = json.loads(zlib.decompress(base64.b64decode(packed)))["geoms"]["link 1"]
    assert (mesh["name"], len(mesh["vert"]), len(mesh["face"])) == ("Mesh", 4, 4)
    np.testing.assert_allclose(np.max(ellipsoid["vert"], axis=0), [0.1, 0.2, 0.3])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".npz", ".onnx"])
def test_exported_policy_runs_without_task(train_result, suffix, tmp_path):
    mjx_rwtq.export(train_result.run, tmp_path / f"cart{suffix}")
    program = (
        f"import mjx_rwtq, sys; print(mjx_rwtq.load_policy('cart{suffix}')([[0.5, 0], [-0.5, 0]]).tolist());"
        "assert 'jax' not in sys.modules and 'rwtq_envs.task' not in sys.modules"
    )
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, check=True)
    (action_past_goal,), (action_before_goal,) = json.loads(output.stdout)
    assert action_past_goal < 0 < action_before_goal


@pytest.mark.parametrize("name", ["robot.mjcf", "robot.XML", "robot"])
@pytest.mark.parametrize("base", ["task import Task", "pendulum import InvertedPendulum"])
def test_model_file_loads_with_any_extension(tmp_path, name, base):
    write_cart(
        tmp_path,
        ('"cart.xml"', repr(name)),
        ("task import Task", f"{base} as Task"),
    )
    (tmp_path / name).write_text('<mujoco><include file="cart.xml"/></mujoco>')
    assert TaskSource.from_name(f"{tmp_path / 'cart.py'}:Cart").task.model.joint(0).name == "rail"
