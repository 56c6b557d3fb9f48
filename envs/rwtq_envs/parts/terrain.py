"""Terrain: a plane, a height field with curriculum levels, or one with Holosoma's mix of tiles."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jax.typing import ArrayLike

_TILE_COUNT, _TILE_POINTS = 11, 80  # Tiles per side of the terrain, and grid points per side of a tile.


class Flat:
    """The scene's unmodified floor, and the interface of all terrains."""

    levels = 1

    def lay(self, spec: mujoco.MjSpec, geom: str = "floor") -> None:
        """Turn the geom named `geom` in `spec` into this terrain, in place."""

    def start(self, key: jax.Array, level: jax.Array) -> jax.Array:
        """Sample a spawn position [2] in the difficulty `level`."""
        return jnp.zeros(2)

    def height(self, places: jax.Array) -> jax.Array:
        """Return the terrain heights [...] at the world positions `places` [..., 2 or 3]."""
        return jnp.zeros(places.shape[:-1])

    def scan(self, qpos: jax.Array, grid: ArrayLike) -> jax.Array:
        """Return terrain heights [n] relative to the root `qpos[:7]`, at `grid` [n, 2] of (forward, left)."""
        w, x, y, z = qpos[3:7]
        heading = jnp.array([1 - 2 * (y * y + z * z), 2 * (w * z + x * y)])
        cos, sin = heading / jnp.sqrt(heading @ heading + 1e-12)
        return self.height(qpos[:2] + jnp.asarray(grid) @ jnp.array([[cos, sin], [-sin, cos]])) - qpos[2]


class HeightField(Flat):
    """A square height field, centered on the origin."""

    cell: float  # The grid spacing, in m.
    points: int  # Grid points per side.

    @property
    def reach(self) -> float:
        """The distance from the center to an edge, in m."""
        return self.cell * (self.points - 1) / 2

    @functools.cached_property
    def heights(self) -> np.ndarray:
        """The height field [y, x], whose minimum is 0."""
        raise NotImplementedError

    def lay(self, spec: mujoco.MjSpec, geom: str = "floor") -> None:
        size = self.reach, self.reach, max(float(self.heights.max()), 1e-6), 0.5
        spec.add_hfield(
            name=geom, nrow=self.points, ncol=self.points, size=size, userdata=self.heights.ravel()
        )
        spec.geom(geom).type, spec.geom(geom).hfieldname = mujoco.mjtGeom.mjGEOM_HFIELD, geom

    def height(self, places: jax.Array) -> jax.Array:
        column, row = ((places[..., axis] + self.reach) / self.cell for axis in (0, 1))
        return map_coordinates(self.heights, [row, column], order=1, mode="nearest")


@dataclass(frozen=True)
class Rough(HeightField):
    """Levels are bands along x. Along y, stripes of rolling slopes alternate with stripes of blocks."""

    step: float = 0.1  # The maximum step height in the last level, in m.
    slope: float = 0.25  # The maximum gradient in the last level.
    levels: int = 5
    band: float = 6.0  # The width of a level and of a stripe, in m.
    block: float = 0.48  # The width of a block, in m.
    cell: float = 0.06  # The grid spacing, in m.
    points: int = 1024  # Grid points per side. The outermost levels extend to the edges.
    seed: int = 0

    def __post_init__(self) -> None:
        if self.reach < (required := self.band * (max(self.levels / 2, 2) + 0.25)):
            raise ValueError(
                f"the terrain extends {self.reach:g} m from its center, but spawning needs {required:g} m; "
                "increase points or decrease band"
            )

    @functools.cached_property
    def heights(self) -> np.ndarray:
        """The height field [y, x], whose minimum is 0."""
        x, y = np.meshgrid(*[np.linspace(-self.reach, self.reach, self.points)] * 2, sparse=True)
        level = np.clip(x / self.band + self.levels / 2, 0, self.levels)
        blocks = (np.arange(self.points) * self.cell / self.block + 1e-6).astype(int)
        tops = np.random.default_rng(self.seed).uniform(size=(blocks[-1] + 1,) * 2)[np.ix_(blocks, blocks)]
        steps = self.step * tops * np.clip(np.ceil(level), 1, None) / self.levels
        frequency = 2 * np.pi / self.band  # The hills have zero height where they meet the blocks.
        hills = self.slope / frequency * level / self.levels * np.sin(frequency * x) * np.sin(frequency * y)
        heights = np.where(y // self.band % 2, steps, hills)
        return (heights - heights.min()).astype(np.float32)

    def start(self, key: jax.Array, level: jax.Array) -> jax.Array:
        x, y = jax.random.uniform(key, (2,))
        return self.band * jnp.array([level + x - self.levels / 2, 4 * y - 2])


@dataclass(frozen=True)
class Tiles(HeightField):
    """Holosoma's mix of 8 m tiles: 20% flat, 60% with random heights, and 20% with square pits."""

    scale: float = 1.0  # Multiplies all heights.
    seed: int = 0
    cell, points = 0.1, _TILE_COUNT * _TILE_POINTS + 1

    @functools.cached_property
    def heights(self) -> np.ndarray:
        """The height field [y, x], whose minimum is 0."""
        rng, depths = np.random.default_rng(self.seed), np.zeros((self.points, self.points))
        for row, column in np.ndindex(_TILE_COUNT, _TILE_COUNT):
            tile = depths[row * _TILE_POINTS :, column * _TILE_POINTS :][:_TILE_POINTS, :_TILE_POINTS]
            difficulty = rng.choice([0.5, 0.75, 0.9]) / 0.9
            tile_type = (row + 2 * column) % 5  # Any five adjacent tiles in a line have the exact mix.
            if tile_type == 1:
                for y, x in rng.integers(_TILE_POINTS - 8, size=(30, 2)):
                    tile[y : y + 8, x : x + 8] = 0.03 * difficulty
            elif tile_type > 1:
                tile[:] = 0.025 + 0.05 * difficulty * rng.uniform(size=tile.shape)
        depths = self.scale * 0.005 * np.floor(depths / 0.005 + 1e-6)  # Holosoma's vertical resolution.
        return (depths.max() - depths).astype(np.float32)

    def start(self, key: jax.Array, level: jax.Array) -> jax.Array:
        """Sample a position within 1 m of the center of one of the central 5 by 5 tiles."""
        tile, offset = jax.random.uniform(key, (2, 2))
        return self.cell * _TILE_POINTS * (jnp.floor(5 * tile) - 2) + 2 * offset - 1
