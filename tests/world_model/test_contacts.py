import mujoco
import pytest

from mjx_rwtq.world_model.contacts import ContactGeometry


@pytest.mark.parametrize(
    ("world", "section", "expected"),
    [
        ("", "", False),
        ("", '<equality><connect site1="a" site2="b"/></equality>', False),
        ("", '<equality><connect site1="fixed" site2="a"/></equality>', True),
        ("", '<equality><weld body1="world" body2="a"/></equality>', True),
        ('<body name="hand" mocap="true"/>', '<equality><weld body1="hand" body2="a"/></equality>', True),
        ("", '<tendon><spatial><site site="fixed"/><site site="a"/></spatial></tendon>', True),
        ("", '<actuator><position site="a" refsite="fixed"/></actuator>', True),
        ('<geom size=".1"/>', "", True),
    ],
)
def test_world_pose_matters_only_with_obstacle_or_anchor(world, section, expected):
    bodies = "".join(f'<body name="{x}"><freejoint/><geom size=".1"/><site name="{x}"/></body>' for x in "ab")
    floor = '<geom type="plane" size="0 0 1"/><site name="fixed"/>'
    xml = f"<mujoco><worldbody>{floor}{world}{bodies}</worldbody>{section}</mujoco>"
    assert ContactGeometry(mujoco.MjModel.from_xml_string(xml)).uses_world_pose == expected
