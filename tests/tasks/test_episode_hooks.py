"""`restart`, `measures`, `mirror` and `guide`, and errors in them, in `inputs` and in `simplify`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq.errors import InputError
from mjx_rwtq.evaluation.evaluator import evaluate_vector_env
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.validation.dry_run import validate_task
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.training.collector import Collector
from mjx_rwtq.training.loops import make_loop
from rwtq_envs.task import Snapshot
from support import SMALL, Slider, make_settings


class CurriculumSlider(Slider):
    """`restart` increments the level, and continues from the final state of the previous episode."""

    def reset(self, key):
        return Snapshot(jnp.zeros(1), jnp.ones(1), {"level": 0, "step": 0})

    def restart(self, key, ended):
        return Snapshot(ended.qpos, ended.qvel, {"level": ended.memory["level"] + 1, "step": 0})

    def next_memory(self, memory, data, action):
        return memory | {"step": memory["step"] + 1}

    def observe(self, data, memory):
        return {"level": memory["level"], "position": data.qpos}

    def measures(self, data, memory):
        return {"level": memory["level"], "step": memory["step"], "is_late": memory["step"] == 3}

    def mirror(self, parts):
        return {"position": -parts["position"], "action": -parts["action"]}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_restart_receives_final_state(mode):
    envs = mjx_rwtq.make_vec(CurriculumSlider, 1, physics="mujoco", autoreset_mode=mode)
    envs.reset(seed=0)
    for _ in range(3 + (mode == "NextStep")):
        observation = envs.step(np.zeros((1, 1)))[0]
    np.testing.assert_allclose(observation, [[1, 3 * 0.002]], rtol=1e-5)
    assert not envs.reset()[0].any()


@pytest.mark.parametrize(
    ("mask", "levels"), [([True, True], [1, 1]), ([True, False], [1, 0])], ids=["all", "one"]
)
def test_reset_mask_restarts_ended_episodes(mask, levels):
    envs = mjx_rwtq.make_vec(CurriculumSlider, 2, physics="mujoco", autoreset_mode="Disabled")
    assert not envs.reset(options={"reset_mask": [True, True]})[0].any()
    for _ in range(3):
        envs.step(np.zeros((2, 1)))
    observations, _ = envs.reset(options={"reset_mask": mask})
    np.testing.assert_allclose(observations, [[level, 3 * 0.002] for level in levels], rtol=1e-5)
    assert not envs.reset()[0].any()


@pytest.mark.slow
def test_training_uses_restart_and_evaluation_uses_reset_and_both_log_measures(tmp_path):
    overrides = SMALL | {"task": CurriculumSlider, "steps": 800, "physics": "fused"}
    last_row = read_rows(mjx_rwtq.train(**overrides, run=tmp_path / "run").run / "metrics.jsonl")[-1]
    assert last_row["measure_level"] > 10 and last_row["eval_measure_level"] == 0
    assert (last_row["measure_step"], last_row["measure_is_late"], last_row["episode_return"]) == (2, 1, 3)
    result = mjx_rwtq.evaluate(tmp_path / "run", episodes=2, task=CurriculumSlider)
    assert result["metrics"] == {"level": 0, "step": 2, "is_late": 1}


def test_collector_mirrors_every_second_environment():
    backend = batching.make_mujoco_backend(selection.make_dynamics(CurriculumSlider(), "mujoco"))
    collector, key = Collector(make_settings(num_envs=2), backend), jax.random.PRNGKey(0)
    step = jax.jit(lambda: collector.step(collector.init(key), jnp.full((2, 1), 0.5), key, allow_mirror=True))
    transition = step()[1]
    assert transition.action.ravel().tolist() == [0.5, -0.5]
    assert transition.next_observation[0, 1] == -transition.next_observation[1, 1] > 0


class GuidedSlider(CurriculumSlider):
    """Its reward is constant, so only the guide determines the action."""

    action_range = 0, 4

    def guide(self, parts):
        return 3 + 0 * parts["position"]


@pytest.fixture(scope="module")
def guided_backend():
    return batching.make_mujoco_backend(selection.make_dynamics(GuidedSlider(), "mujoco"))


@pytest.mark.slow
def test_actor_learns_guide_in_task_units(guided_backend):
    settings = make_settings(**SMALL | {"algo": "td3", "guidance": 10, "update_ratio": 1})
    loop = make_loop(settings, guided_backend)
    assert loop.agent.make_dummy_batches().guide is not None  # A user's algorithm is first traced on these.
    state = jax.jit(lambda: loop.run_chunk(loop.init(0), loop.warmup_iterations + 100))()
    observation = loop.collector.get_agent_input(state.collection.scales, state.collection.episodes)
    action = jnp.tanh(loop.agent.policy_outputs(loop.agent.get_policy(state.learner), observation))
    np.testing.assert_allclose(loop.collector.to_task_action(action), 3, atol=0.1)


def test_guide_requires_full_observation(guided_backend):
    assert (
        Collector(make_settings(observed_values=1, guidance=0), guided_backend).compute_reference_action(
            jnp.zeros(1)
        )
        is None
    )
    with pytest.raises(InputError, match="observed_values 0, or guidance 0"):
        Collector(make_settings(observed_values=1), guided_backend)


def return_unknown_input(self, data, memory, action):
    return {"xfrc": action}


def return_wrong_input_shape(self, data, memory, action):
    return {"xfrc_applied": jnp.zeros(6)}


def return_bare_array(self, data, memory, action):
    return action


def read_derived_field(self, data, memory, action):
    return {"ctrl": data.xpos[1, :1]}


def omit_memory_key(self, key, ended):
    return Snapshot(ended.qpos, ended.qvel, {"level": 0})


def add_parameter(self, key, ended):
    return self.reset(key)._replace(parameters={"gravity": jnp.zeros(3)})


def return_vector_measure(self, data, memory):
    return {"error": jnp.zeros(2)}


def return_unknown_part(self, parts):
    return {"positon": parts["position"]}


def return_wrong_action_shape(self, parts):
    return jnp.zeros(2)


def read_unknown_part(self, parts):
    return parts["positon"]


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("inputs", return_unknown_input, "'xfrc'.*xfrc_applied"),
        ("inputs", return_wrong_input_shape, r"shape \(6,\).*\(2, 6\)"),
        ("inputs", return_bare_array, "must be a dictionary"),
        ("inputs", read_derived_field, "only qpos, qvel, act, time"),
        ("restart", omit_memory_key, "the memory that reset returns"),
        ("restart", add_parameter, "the parameters that reset returns"),
        ("measures", return_vector_measure, "a scalar"),
        ("mirror", return_unknown_part, "'positon'.*position"),
        ("guide", return_wrong_action_shape, r"shape \(2,\).*\(1,\)"),
        ("guide", read_unknown_part, "positon"),
    ],
)
def test_invalid_hook_error_has_source_line(method, function, message):
    with pytest.raises(InputError, match=message) as error:
        selection.make_dynamics(type("Faulty", (CurriculumSlider,), {method: function})(), "auto")
    assert f"test_episode_hooks.py line {inspect.getsourcelines(function)[1] + 1}" in str(error.value)


@pytest.mark.parametrize(
    ("action_range", "message"),
    [(([0, 0], [1, 1]), "1 controls"), ((1, -1), "from 1 to -1"), (([0, 0], [1, 1, 1]), "of equal length")],
)
def test_mismatched_action_range_is_rejected(action_range, message):
    with pytest.raises(InputError, match=message):
        selection.make_dynamics(type("Faulty", (Slider,), {"action_range": action_range})(), "mujoco")


def make_backend_with_timestep(timestep):
    def simplify(self, spec):
        spec.option.timestep = timestep
        return "larger timestep"

    task = type("Coarse", (CurriculumSlider,), {"frame_skip": 10, "simplify": simplify})()
    return batching.make_mujoco_backend(selection.make_dynamics(task, "mujoco", simplified=True))


def test_simplify_may_use_larger_timestep_that_divides_dt():
    backend = make_backend_with_timestep(0.01)
    states = backend.start(
        jax.vmap(backend.dynamics.checked_task.reset)(jax.random.split(jax.random.key(0), 1))
    )
    assert backend.step(states, jnp.zeros((1, 1))).world.motion.time == pytest.approx(0.02)
    with pytest.raises(InputError, match="divides the task's step"):
        make_backend_with_timestep(0.003)


class PrunedSlider(Slider):
    geoms = '<geom name="trim" size=".01" contype="0" conaffinity="0"/><geom name="main" size=".1"/>'

    def simplify(self, spec):
        spec.delete(spec.geom("trim"))
        return "no trim"


def delete_motor(self, spec):
    spec.delete(spec.actuator("push"))
    return "no motor"


def replace_geom(self, spec):
    spec.bodies[1].add_geom(size=[0.01, 0, 0])
    return PrunedSlider.simplify(self, spec)


def observe_first_geom(self, data, memory):
    return data.geom_xpos[0]


def reset_with_friction(self, key):
    return Slider.reset(self, key)._replace(parameters={"geom_friction": self.model.geom_friction})


@pytest.mark.parametrize("physics", ["mujoco", "jax"])
@pytest.mark.parametrize(
    ("members", "field"),
    [
        ({"observe": observe_first_geom}, "geom_xpos"),
        ({"observe": observe_first_geom, "simplify": replace_geom}, "geom_xpos"),
        ({"reset": reset_with_friction}, "geom_friction"),
        ({"simplify": delete_motor}, "ctrl"),
    ],
)
def test_simplify_may_not_renumber_used_elements(members, field, physics):
    with pytest.raises(InputError, match=f"Faulty.simplify changes {field}, which the task uses"):
        _ = selection.make_dynamics(
            type("Faulty", (PrunedSlider,), members)(), physics, simplified=True
        ).output_shapes


def test_simplify_may_delete_unused_elements():
    dynamics = selection.make_dynamics(PrunedSlider(), "mujoco", simplified=True)
    assert (dynamics.model.ngeom, dynamics.output_shapes.reward.shape) == (1, ())


def return_nan_control(self, data, memory, action):
    return {"ctrl": action * jnp.nan}


def return_nan_qpos(self, key, ended):
    return ended._replace(qpos=ended.qpos * jnp.nan)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"inputs": return_nan_control}, "inputs .* a ctrl that is nan"),
        ({"restart": return_nan_qpos}, "restart .* a qpos that is nan"),
        ({"command_ranges": {"speed": (0, 1)}}, "define with_command"),
        ({"command_ranges": {"speed": (0, 1)}, "with_command": lambda *_: {}}, "with_command changes"),
    ],
)
def test_dry_run_rejects_invalid_hook(members, message):
    with pytest.raises(InputError, match=message):
        validate_task(type("Faulty", (CurriculumSlider,), members)())


def test_nan_control_truncates_episode_and_keeps_measures():
    def inputs(self, data, memory, action):
        return {"ctrl": jnp.where(memory["step"] == 2, jnp.nan, action)}

    envs = mjx_rwtq.make_vec(type("Faulty", (CurriculumSlider,), {"inputs": inputs}), 1, physics="mujoco")
    assert evaluate_vector_env(lambda _: [[0]], envs, 0).metrics["step"] == 1.5


@pytest.mark.slow
def test_kernel_applies_frictionloss_that_only_restart_sets():
    class FrictionSlider(Slider):
        def reset(self, key):
            return Snapshot(jnp.zeros(1), jnp.zeros(1), 0.0, {"dof_frictionloss": jnp.zeros(1)})

        def restart(self, key, ended):
            return self.reset(key)._replace(parameters={"dof_frictionloss": jnp.full(1, 5)})

    def get_second_episode_qvel(physics):
        envs = mjx_rwtq.make_vec(FrictionSlider, 1, physics=physics, autoreset_mode="SameStep")
        envs.reset(seed=0)
        for _ in range(5):
            envs.step(np.ones((1, 1)))
        return envs.get_state()[1]

    np.testing.assert_allclose(*map(get_second_episode_qvel, ["fused", "mujoco"]), rtol=1e-3)
