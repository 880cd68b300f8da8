"""A client that starts again does not repeat a preflight, unless something may have changed."""

import pytest

from tests.support.project import cli, questions
from tracemill.errors import FatalError
from tracemill.steps.serve import start_server

REFUSED = "is not the model that this data set's replies come from"


def statuses(session):
    return {check.name: check.status for check in session.preflight}


def test_a_later_run_generates_nothing_for_preflight_and_still_compares_the_model(project, server):
    project.run()
    asked = len(server.asked_for)
    project.prompts(questions(8)).set(generate={"concurrency": 3}).run()
    assert len(server.asked_for) == asked + 3 and server.preflights == 1
    first, second = sorted(project.manifest.servers, key=lambda session: session.started)
    assert (second.preflight_of, second.preflight_tokens) == (first.id, 0) and second.run != first.run
    assert statuses(second) == statuses(first) | {"same model": "passed"}
    assert project.manifest.replay.status == "agrees"


def test_a_pass_outlasts_a_client_that_made_no_reply_and_its_warnings_are_repeated(project, server, caplog):
    server.b.reasoning_field = None
    start_server(project.planned())
    project.run()
    assert server.preflights == 1 and caplog.text.count("it leaves reasoning in content") == 2


def test_a_launched_server_that_stays_up_is_not_asked_again(project):
    start_server(project.launch().planned())
    project.run()
    assert len(project.starts()) == 1 and project.manifest.servers[0].preflight_of


@pytest.mark.parametrize("restarts", [False, True], ids=["in place", "restarted"])
@pytest.mark.parametrize("change", [{"weights": 1}, {"weight_version": "v2"}], ids=["unnamed", "named"])
def test_other_weights_at_the_same_address_are_refused(project, server, change, restarts):
    project.run()
    vars(server.b).update(change)
    if restarts:
        server.stop()
        server.start()
    with pytest.raises(FatalError, match=REFUSED):
        project.prompts(questions(8)).run()
    assert len(server.requests) == 5


def test_other_weights_in_the_same_process_get_a_preflight_of_their_own(project, server):
    start_server(project.planned())  # no reply binds the data set yet
    server.b.weights, server.b.thinks = 1, False
    with pytest.raises(FatalError, match="'canaries'"):
        project.run()


def test_a_pass_does_not_admit_a_server_that_was_refused_as_another_model(project, serve):
    project.run()
    project.attach(stranger := serve(weights=1)).prompts(questions(8))
    for _ in range(2):
        with pytest.raises(FatalError, match=REFUSED):
            project.run()
    assert stranger.preflights == 1 and not stranger.requests


CHANGES = {
    "restart": lambda _, server: (server.stop(), server.start()),
    "flags": lambda _, server: server.b.flags.update(tp_size=2),
    "sampling": lambda project, _: project.set(sampling={"temperature": 0.3}),
    "checks": lambda project, _: project.set(validate={"replay": {"tolerance": 0.5}}),
    "discard": lambda project, _: cli("discard", project.manifest.servers[0].id),
}


@pytest.mark.parametrize("change", CHANGES)
def test_preflight_is_repeated_after_a_change(project, server, change):
    project.run()
    CHANGES[change](project, server)
    project.prompts(questions(8)).run()
    assert server.preflights == 2


def test_preflight_is_repeated_after_the_breaker_has_tripped(project, server):
    server.b.always = "unclosed"
    with pytest.raises(FatalError, match="circuit breaker"):
        project.prompts(questions(200)).run()
    server.b.thinks = False
    with pytest.raises(FatalError, match="'canaries'"):
        project.run()


@pytest.mark.parametrize("flavor", ["router", "vllm"])
def test_a_server_that_does_not_tell_its_start_is_always_asked_again(project_for, flavor):
    project, server = project_for("qwen3", flavor=flavor)
    project.run()
    server.b.thinks = False
    with pytest.raises(FatalError, match="'canaries'"):
        project.prompts(questions(8)).run()
