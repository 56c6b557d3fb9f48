"""Computes touch and contact sensors from the list of active contacts."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_rwtq.compiler import get_row
from mjx_rwtq.sim import mjx
from mjx_rwtq.sim.mjx_internals import cast_ray
from mjx_rwtq.sim.solver.contacts import ContactList

_MIN_DISTANCE, _MAX_FORCE = 1, 2  # MuJoCo's codes for a contact sensor's `reduce`.


def fill_contact_sensors(model: mjx.Model, data: mjx.Data, contacts: ContactList) -> mjx.Data:
    if model.opt.disableflags & mjx.DisableBit.SENSOR:
        return data
    values = data.sensordata
    readers = {mjx.SensorType.TOUCH: _read_touch_sensor, mjx.SensorType.CONTACT: _read_contact_sensor}
    for sensor_type, read_sensor in readers.items():
        for sensor in np.flatnonzero(model.sensor_type == sensor_type):
            addresses = model.sensor_adr[sensor] + np.arange(model.sensor_dim[sensor])
            values = values.at[addresses].set(read_sensor(model, data, contacts, int(sensor)))
    return data.replace(sensordata=values)


def _read_touch_sensor(model: mjx.Model, data: mjx.Data, contacts: ContactList, sensor: int) -> jax.Array:
    """Sum the normal forces of the contacts on the site's body whose outward rays hit the site."""
    site = model.sensor_objid[sensor]
    signs = (contacts.pairs.bodies == model.site_bodyid[site]) @ np.array([1, -1], np.float32)

    def add_force(index: jax.Array, total: jax.Array) -> jax.Array:
        point = get_row(contacts.points, index)
        sign = get_row(signs, point.pair)
        ray = jnp.stack([point.position - data.site_xpos[site], sign * point.axes[0]]) @ data.site_xmat[site]
        is_hit = (sign != 0) & (cast_ray(model.site_size[site], *ray, model.site_type[site]) < np.inf)
        return total + jnp.where(is_hit, contacts.compute_force(index, data.qacc)[0, 0], 0)

    cutoff = model.sensor_cutoff[sensor]
    return jnp.minimum(contacts.fold(add_force, jnp.zeros(())), jnp.where(cutoff > 0, cutoff, np.inf))


def _read_contact_sensor(model: mjx.Model, data: mjx.Data, contacts: ContactList, sensor: int) -> jax.Array:
    """Fill the sensor's slots. MJX has already rejected netforce, and matching by anything but geoms."""
    field_bits, reduction, slot_count = model.sensor_intprm[sensor]
    geoms, wildcard = contacts.pairs.geoms, mujoco.mjtObj.mjOBJ_UNKNOWN
    first = (geoms == model.sensor_objid[sensor]) | (model.sensor_objtype[sensor] == wildcard)
    second = (geoms == model.sensor_refid[sensor]) | (model.sensor_reftype[sensor] == wildcard)
    signs = np.where(first[:, 0] & second[:, 1], 1, -1 * (first[:, 1] & second[:, 0])).astype(np.float32)

    def compute_rank(index: jax.Array) -> jax.Array:
        point = get_row(contacts.points, index)
        keys = {
            _MIN_DISTANCE: point.depth + get_row(contacts.pairs.margin, point.pair),
            _MAX_FORCE: -(contacts.compute_force(index, data.qacc)[0] ** 2).sum(),
        }
        return jnp.where(get_row(signs, point.pair) != 0, keys.get(reduction, 0.0), np.inf)

    ranks = contacts.tabulate(compute_rank)
    match_count = contacts.fold(lambda index, total: total + (get_row(ranks, index) < np.inf), jnp.zeros(()))

    def read_slot(previous: Any, _: None) -> tuple[Any, jax.Array]:
        def select_next(index: jax.Array, best: Any) -> Any:
            rank = get_row(ranks, index)
            is_next = rank < best[0]
            is_next &= (rank > previous[0]) | (rank == previous[0]) & (index > previous[1])
            return jnp.where(is_next, rank, best[0]), jnp.where(is_next, index, best[1])

        rank, index = contacts.fold(select_next, (jnp.float32(np.inf), jnp.int32(0)))
        fields = [match_count[None], *_compute_contact_fields(model, data, contacts, index, signs)]
        slot = jnp.concatenate([field for bit, field in enumerate(fields) if field_bits >> bit & 1])
        return (rank, index), jnp.where(rank < np.inf, slot, 0)

    return jax.lax.scan(read_slot, (jnp.float32(-np.inf), jnp.int32(0)), length=slot_count)[1].ravel()


def _compute_contact_fields(
    model: mjx.Model, data: mjx.Data, contacts: ContactList, index: jax.Array, signs: np.ndarray
) -> list[jax.Array]:
    """Return the force, torque, distance, position, normal, tangent, and linear and angular velocity."""
    point = get_row(contacts.points, index)
    sign, margin, bodies = get_row((signs, contacts.pairs.margin, contacts.pairs.bodies), point.pair)
    angular, linear = jnp.split(data.cvel[bodies], 2, axis=1)
    linear += jnp.cross(angular, point.position - data.subtree_com[model.body_rootid][bodies])
    velocities = jnp.stack([linear[1] - linear[0], angular[1] - angular[0]]) @ point.frame.T
    flip = jnp.array([1, 1, sign])
    forces = flip * contacts.compute_force(index, data.qacc)
    return [*forces, (point.depth + margin)[None], point.position, *(sign * point.axes), *(flip * velocities)]
