import pytest

from gpushard.runner.messages import Connected
from gpushard.training.contacts import Contacts
from gpushard.training.hangs import HangDetector


@pytest.mark.parametrize(("step_seconds", "limit"), [(1, 600), (100, 2000)])
def test_the_trainers_limit_adapts_to_its_steps(step_seconds, limit):
    hangs = HangDetector(None, reports_steps=True, now=0)
    hangs.note_progress(step_seconds)
    assert hangs.verdict(step_seconds + limit - 1) is None
    assert "no step has finished" in hangs.verdict(step_seconds + limit + 1)


def test_a_slow_start_is_no_hang_while_it_uses_the_cpu():
    hangs = HangDetector(5, reports_steps=True, now=0)
    hangs.note_busy(9000)
    assert hangs.verdict(9050) is None
    assert hangs.verdict(9100)


def test_a_silent_script_gets_one_warning_and_is_ended_only_on_request():
    hangs = HangDetector(None, reports_steps=False, now=0)
    assert hangs.warning(1000) is None and hangs.verdict(1e6) is None
    assert hangs.warning(1e6) and hangs.warning(2e6) is None
    assert HangDetector(5, reports_steps=False, now=0).verdict(6)


def test_a_timeout_of_zero_means_never():
    hangs = HangDetector(0, reports_steps=True, now=0)
    assert hangs.verdict(1e6) is None and hangs.warning(1e6) is None


def test_members_have_met_only_if_a_connection_joins_two_of_them():
    contacts = Contacts([29500])
    contacts.add(0, Connected([("a:1", "a:2"), ("a:2", "a:1"), ("a:3", "storage:443")]))
    contacts.add(1, Connected([("a:4", "storage:443")]))
    assert not contacts.have_met
    contacts.add(0, Connected([("a:5", "a:6")]))
    contacts.add(1, Connected([("a:6", "a:5")]))
    assert contacts.have_met
