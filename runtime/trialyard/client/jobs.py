"""`Job` and `get_job`: a job on the cluster, as Python sees it."""

from trialyard.client import connection
from trialyard.client.following import error_of_job, look_up_again, until_over
from trialyard.client.pulling import results_of
from trialyard.model.checks import finite_number
from trialyard.model.limits import check_name
from trialyard.model.param_space import ParamSpace
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.client import Client
from trialyard.storage.results import Results


class Job:
    """It holds no connection, and the job goes on whatever becomes of this process."""

    def __init__(self, client: Client, job: pb.Job, space: ParamSpace | None = None) -> None:
        self.id: str = job.id
        self.name: str = job.spec.name
        self._address, self._token, self._job, self._space = client.address, client.token, job, space

    @property
    def state(self) -> str:
        """`waiting`, `running`, `paused`, `finished`, `failed` or `cancelled`, as the manager says now."""
        with self._connect() as client:
            return look_up_again(client, self._job).state

    def wait(self, timeout: float | None = None) -> Results:
        """Returns or raises as `ty.run` would have. After `timeout` seconds it raises `TimeoutError`."""
        seconds = None if timeout is None else finite_number(timeout, "timeout")
        with self._connect() as client:
            job = until_over(client, look_up_again(client, self._job), seconds)
            if error := error_of_job(job):
                raise error
            return results_of(client, job, self._space)

    def results(self) -> Results:
        """What is stored so far. A checkpoint or a `path` is fetched when it is first used."""
        with self._connect() as client:
            return results_of(client, look_up_again(client, self._job), self._space)

    def cancel(self) -> None:
        """What it has stored stays. For a job that has ended, it does nothing."""
        with self._connect() as client:
            client.cancel(look_up_again(client, self._job).id)

    def __repr__(self) -> str:
        return f"Job({self.id}, name={self.name!r})"

    def _connect(self) -> Client:
        return Client(self._address, self._token, patient=True)


def get_job(job: str) -> Job:
    """The job with this id or name. By name, an active job comes before ended ones, and then the newest."""
    client = connection.started().client
    return Job(client, client.job(check_name(job, "A job's id or name")))
