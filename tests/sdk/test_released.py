"""Nothing that a released server offered may go."""

from pathlib import Path

from released import surface


def test_every_released_route_key_and_metric_is_still_there(server):
    released = set(Path(__file__).with_name("released.txt").read_text().splitlines())
    assert len(released) > 200 and released - surface(server) == set()
