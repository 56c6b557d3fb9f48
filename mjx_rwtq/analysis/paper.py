"""The returns in Table 3 of Fan and Liu (2022), measured on Gym's -v2 tasks."""

_TASK_NAMES = ("HalfCheetah", "Hopper", "Walker2d", "Humanoid")
_TABLE_3 = {
    "sac-rwtq": ((11380.58, 11786.80), (3372.52, 3559.88), (5633.46, 5809.92), (8975.51, 9646.28)),
    "sac": ((10709.93, 11237.76), (3323.42, 3481.39), (5284.16, 5487.08), (7938.33, 8246.74)),
    "sac-rw2q": ((11322.30, 11697.48), (2634.42, 3405.89), (5257.34, 5652.01), (7566.84, 9307.77)),
    "sac-rw4q": ((11299.84, 11601.23), (3046.30, 3570.60), (5222.29, 5493.32), (8096.29, 8896.04)),
    "td3": ((5063.66, 5342.82), (2891.64, 3440.67), (4959.61, 5292.69), (6575.25, 7069.56)),
    "ddpg": ((2713.98, 3116.91), (1217.13, 2648.66), (2876.67, 4969.16), (72.17, 81.34)),
    "ppo": ((1506.34, 1715.42), (2079.46, 3048.79), (1482.81, 3230.07), (579.93, 645.80)),
}


def get_published_returns(algo: str, task_name: str) -> tuple[float, float] | tuple[None, None]:
    """Return the maximum mean return over five seeds and the maximum single return, if published."""
    if algo in _TABLE_3 and task_name in _TASK_NAMES:
        return _TABLE_3[algo][_TASK_NAMES.index(task_name)]
    return None, None
