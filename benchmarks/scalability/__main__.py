import contextlib
import io
import sys

from farro_cli.process_tuning import raise_open_file_limit, run_tuned
from scalability import features, interfaces, simulation  # noqa: F401  (they register their cases)
from scalability.cases import CASES
from scalability.cluster import create_cluster


async def run_case(case, size):
    with contextlib.redirect_stdout(io.StringIO()):
        async with create_cluster() as cluster:
            return await case.measure(size, cluster)


if __name__ == "__main__":
    raise_open_file_limit()
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        cells = (f"{size:,}: {run_tuned(run_case(case, size))}" for size in case.sizes)
        print(f"| {case.title} | {' | '.join(cells)} |", flush=True)
