"""Times the dashboard's pages with a million stored agents: `python benchmarks/dashboard.py`."""

import asyncio
import shutil
import sqlite3
import tempfile
from contextlib import closing
from statistics import median
from time import perf_counter

from playwright.async_api import async_playwright

from farro_silo.testing import LocalCluster
from harness.web_shop import Add, app

# The URL fragment of each page, and a selector that matches once its data is rendered.
PAGES = {
    "": ".arc",
    "type?name=counter": ".keys a",
    "type?name=counter&after=k0999900": ".keys a",
    "agent?id=counter/k0765432": "pre",
}


def populate_store(store_path):
    with closing(sqlite3.connect(store_path)) as connection, connection:
        [body] = connection.execute("SELECT body FROM states").fetchone()
        rows = ((b"counter/k%07d" % index, body) for index in range(1_000_000))
        connection.executemany("INSERT INTO states (agent, version, body) VALUES (?, 1, ?)", rows)


async def time_page_load(page, url, selector):
    await page.goto("about:blank")
    started_at = perf_counter()
    await page.goto(url)
    await page.locator(selector).first.wait_for()
    return perf_counter() - started_at


async def main(store_path):
    async with (
        LocalCluster(app, 3, store=f"sqlite:///{store_path}") as cluster,
        async_playwright() as playwright,
    ):
        await cluster.client.call("counter/seed", Add(1))
        await asyncio.to_thread(populate_store, store_path)
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        for fragment, selector in PAGES.items():
            url = f"http://{cluster.silos[0].address}/#/{fragment}"
            durations = [await time_page_load(page, url, selector) for _ in range(5)]
            print(f"{1000 * median(durations):5.0f} ms  #/{fragment}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(f"{directory}/state.db"))
