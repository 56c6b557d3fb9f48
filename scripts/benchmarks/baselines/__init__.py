"""The trainers that `race.py`, `robot_race.py` and `peers.py` run as subprocesses."""
