"""Loads robot models, and removes contacts from them for faster training."""

from collections.abc import Sequence

import mujoco

from rwtq_envs import MissingModelError


def menagerie(robot: str, scene: str = "scene") -> mujoco.MjSpec:
    """Load `robot`/`scene`.xml of MuJoCo Menagerie from $MENAGERIE_ROOT, or else from a cached download."""
    import mujoco_menagerie

    entry = mujoco_menagerie.get(robot)
    hint = "set MENAGERIE_ROOT to a copy of MuJoCo Menagerie"
    try:
        file = entry.xml(scene)
    except mujoco_menagerie.MenagerieError as error:
        cause = " ".join(str(error).split())
        raise MissingModelError(f"the model {robot} could not be loaded ({cause}); {hint}") from error
    if not file.is_file():
        raise MissingModelError(f"{file} is missing; {hint}")
    return entry.spec(scene)


def keep_contacts(
    spec: mujoco.MjSpec, *between: tuple[Sequence[str], Sequence[str]], exempt: Sequence[mujoco.MjsGeom] = ()
) -> None:
    """Disable all other collisions in `spec`, in place, as in `Task.simplify`.

    `between` holds pairs of lists of geom names. Each geom in one list collides with each geom in the other.
    The geoms in `exempt` keep all of their contacts.
    """
    geoms = {geom.name: geom for geom in spec.geoms}
    for name in {name for pair in between for names in pair for name in names} - geoms.keys():
        raise ValueError(f"the model has no geom {name!r}")
    # One collision bit for each pair of lists, then one for each distinct filter among the exempt geoms.
    exempt_filters = sorted({(geom.contype, geom.conaffinity) for geom in exempt} - {(0, 0)})
    for geom in spec.geoms:
        contype = [geom.name in first for first, _ in between]
        conaffinity = [geom.name in second for _, second in between]
        for bits in exempt_filters:
            contype.append((geom.contype, geom.conaffinity) == bits and geom in exempt)
            conaffinity.append(bool(geom.contype & bits[1] or geom.conaffinity & bits[0]))
        geom.contype, geom.conaffinity = (
            sum(is_set << bit for bit, is_set in enumerate(flags)) for flags in (contype, conaffinity)
        )
    exempt_names = {geom.name for geom in exempt}
    for pair in spec.pairs:
        names = pair.geomname1, pair.geomname2
        is_listed = any(
            a in first and b in second for first, second in between for a, b in (names, names[::-1])
        )
        if not is_listed and exempt_names.isdisjoint(names):
            spec.delete(pair)


def keep_sole_contacts(spec: mujoco.MjSpec, soles: Sequence[Sequence[str]]) -> None:
    """Let only the geoms `soles` [feet][n] of the robot, body 1, collide with the geom "floor", in place.

    Other geoms outside the robot keep their contacts.
    """
    names = [name for sole in soles for name in sole]
    robot_geoms = spec.bodies[1].find_all("geom")
    obstacles = [geom for geom in spec.geoms if geom not in robot_geoms and geom.name != "floor"]
    keep_contacts(spec, (names, ["floor"]), exempt=obstacles)
    for name in names:
        spec.geom(name).condim, spec.geom(name).margin = 3, 0
