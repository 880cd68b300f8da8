"""A host group whose hosts are the nodes of a Slurm job. The job is submitted again whenever it ends too soon."""

import logging
import threading
from typing import NamedTuple

from tracemill.dataset.runs.figures import duration
from tracemill.digest import digest
from tracemill.errors import FatalError, Stopped, TracemillError, UsageError
from tracemill.launch.address import Address
from tracemill.launch.agent import slurm
from tracemill.launch.agent.slurm import Job
from tracemill.launch.agent.survey import Survey, survey
from tracemill.launch.groups import HostGroup
from tracemill.launch.launcher import Task
from tracemill.launch.plan.slurm import expected_nodes, gpus_per_node, job_options
from tracemill.launch.plan.topology import Topology
from tracemill.launch.preparation import Preparation
from tracemill.launch.reach.hosts import Host
from tracemill.launch.reach.slurm import nodes_of
from tracemill.launch.waiting import Waiting

log = logging.getLogger(__name__)

_RENEW_SECONDS = 10
_LAG_SECONDS = 3  # between the end of a job's processes and Slurm's saying so
_SEE_THE_LIMITS = (
    "Hold server.launch.slurm and server.launch.nodes against `scontrol show partition`, `sacctmgr show qos` and "
    "`sacctmgr show assoc`."
)


class _RunningJob(NamedTuple):
    id: str
    nodes: HostGroup


class SlurmGroup:
    """It is used like a `HostGroup`, and passes the work on to the group of the job that runs now."""

    name = "Slurm"

    def __init__(
        self, topology: Topology, login: Host, task: Task, hub_token: str | None, job: str | None = None
    ) -> None:
        self._topology = topology
        self._login = login
        self._task = task
        self._hub_token = hub_token
        self.preparation = Preparation(topology, [login] * topology.launch.nodes, hub_token, on_login_node=True)
        model = [topology.model.path, *(topology.model.parts[name] for name in ("weights", "config", "tokenizer"))]
        self._key = digest(model, job or topology.launch.model_dump(mode="json", exclude_defaults=True))[:12]
        self._running: _RunningJob | None = None
        self._jobs_without_progress = 0  # in a row
        self._renewer: threading.Thread | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()

    @property
    def host_names(self) -> list[str]:
        return [f"node {number}" for number in range(1, self._topology.launch.nodes + 1)]

    @property
    def replicas(self) -> int:
        return self._running.nodes.replicas if self._running else 1

    def surveys(self) -> list[Survey]:
        """What the nodes are expected to have."""
        return expected_nodes(self._topology.launch, self._login.call(survey))

    def sbatch_options(self) -> list[str]:
        """Those of the first submission, with the CPUs and memory that go with the job's GPUs."""
        launch = self._topology.launch
        options = job_options(launch)
        return [*options, *self._login.call(slurm.full_share, options, gpus_per_node(launch))]

    def locate(self, replica: int, waiting: Waiting, revive: bool) -> Address:
        while True:
            running = self._ensure_job(waiting)
            try:
                return running.nodes.locate(replica, waiting, revive)
            except TracemillError:
                waiting.pause("", _LAG_SECONDS)
                job = self._claim_job()
                if job and job.id == running.id and job.state == "RUNNING":
                    raise  # the job's end was not the cause, so another job would not help

    def claim(self, replica: int, owner: str, seconds: float | None) -> None:
        assert self._running
        self._login.call(slurm.claim_job, self._key, owner, seconds)
        self._running.nodes.claim(replica, owner, seconds)

    def close(self, release: bool) -> None:
        self._closed.set()
        if self._running:
            self._running.nodes.close(release)
        if self._renewer:
            self._renewer.join(1)
            self._login.tell(slurm.release_job_claim, self._key, self._task.name)
        self._login.close()

    def _claim_job(self) -> Job | None:
        return self._login.call(slurm.claim_job, self._key, self._task.owner, self._task.idle_timeout)

    def _ensure_job(self, waiting: Waiting) -> _RunningJob:
        """Adopt the job or submit it, and wait until it has its nodes."""
        with self._lock:
            job = self._claim_job()
            self._begin_renewing()
            while job is None or not job.nodes:
                if job is None or job.ended:
                    self._submit(job, waiting.stop)
                elif job.asks_too_much:
                    self._sbatch()
                else:
                    self._pause_in_queue(job, waiting)
                job = self._claim_job()
            if self._closed.is_set():
                raise Stopped
            if self._running is None or self._running.id != job.id:
                self._leave_nodes()
                nodes = HostGroup(self._topology, nodes_of(job, self._login), self._task, self._hub_token)
                self._running = _RunningJob(job.id, nodes)
            return self._running

    def _pause_in_queue(self, job: Job, waiting: Waiting) -> None:
        if job.hopeless:
            raise UsageError(f"Slurm will never start job {job.id} ({job.reason}). {_SEE_THE_LIMITS}")
        waiting.note(None)
        news = f"Waiting in Slurm's queue with job {job.id}: {job.state.lower()}"
        if job.state == "PENDING":
            news += f" for {duration(job.waited)}"
        if job.reason != "None":
            news += f", because of {job.reason}"
        waiting.pause(news, min(10, 0.5 + job.waited / 10, self._task.idle_timeout / 4))

    def _leave_nodes(self) -> None:
        if self._running is None:
            return
        if self._running.nodes.has_progressed:
            self._jobs_without_progress = 0
        self._running.nodes.close(release=False)
        self._running = None

    def _submit(self, last: Job | None, stop: threading.Event) -> None:
        had_a_job = self._running is not None or self._jobs_without_progress > 0
        self._leave_nodes()
        if last and self._jobs_without_progress > self._topology.launch.max_restarts:
            raise TracemillError(
                f"{self._jobs_without_progress} Slurm jobs in a row have ended before anything was generated, the last "
                f"as {last.state}. If that is its time limit, raise server.launch.slurm.time. Its log ends:\n"
                f"{last.log_tail}"
            )
        if last and had_a_job:
            log.warning("Slurm job %s has ended (%s). Submitting another.", last.id, last.state)
        else:
            self._prepare_on_the_login_node(stop)
        self._claim_job()  # preparing takes long, and a teardown may have released the claim meanwhile
        self._sbatch()
        self._jobs_without_progress += 1

    def _sbatch(self) -> None:
        launch = self._topology.launch
        self._login.call(slurm.submit, self._key, self._topology.model.path, job_options(launch), gpus_per_node(launch))

    def _prepare_on_the_login_node(self, stop: threading.Event) -> None:
        """So that a mistake doesn't cost a wait in the queue, nor a download the job's time."""
        servers = self.preparation.plan(self.surveys(), stop)
        self.preparation.check_fit()
        if self.preparation.lacks_engine:
            log.info("The login node can't run the image, so the flags are checked and the model fetched in the job.")
            return
        self.preparation.fetch(servers[0][-1], stop)

    def _begin_renewing(self) -> None:
        if self._renewer is None:
            self._renew()
            self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
            self._renewer.start()

    def _keep_renewing(self) -> None:
        while not self._closed.wait(min(_RENEW_SECONDS, self._task.idle_timeout / 4)):
            try:
                self._renew()
            except FatalError:
                return  # to repeat a login that is refused would only get us banned
            except (TracemillError, OSError):
                continue

    def _renew(self) -> None:
        task = self._task
        self._login.call(slurm.renew_job_claims, self._key, task.owner, task.name, task.idle_timeout)
