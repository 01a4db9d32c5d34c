import argparse
import json
import os
import sys

from failures.cases import CASES
from farro_cli.process_tuning import run_tuned
from harness import network
from harness.deployment import Deployment


async def run_case(name, store):
    env = {"PYTHONPATH": os.environ["PYTHONPATH"]}
    async with (
        Deployment("failures.app:app", store, env=env) as deployment,
        deployment.create_client() as client,
    ):
        return await CASES[name](deployment, client)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/failures")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--store", choices=("sqlite", "postgres"), default="postgres")
    options = parser.parse_args()
    if unknown_names := set(options.cases) - set(CASES):
        parser.error(f"unknown case: {unknown_names.pop()}")
    if not network.isolate():
        sys.exit("cannot create a network namespace on this machine")
    for name in options.cases or CASES:
        results = run_tuned(run_case(name, options.store))
        print(name, json.dumps(results), flush=True)
