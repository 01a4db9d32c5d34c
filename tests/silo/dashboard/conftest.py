import shutil
import subprocess
from contextlib import AsyncExitStack

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from farro_silo.testing import LocalCluster
from harness.web_shop import create_extended_app

expect.set_options(timeout=20_000)

# The page's one-second poll interval and retry delay would otherwise dominate the tests' duration.
SHORTEN_TIMERS_SCRIPT = """{
    const originalSetTimeout = setTimeout;
    window.setTimeout = (callback, ms) => originalSetTimeout(callback, ms === 1000 ? 100 : ms);
}"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser(pytestconfig):
    subprocess.run([pytestconfig.rootpath / "scripts" / "get-server", "chromium"], check=True)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def start_cluster():
    async with AsyncExitStack() as stack:

        async def start_cluster(app=None, silos=1, **settings):
            cluster = LocalCluster(app or create_extended_app(), silos, **settings)
            return await stack.enter_async_context(cluster)

        yield start_cluster


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, start_cluster):
    """A page that closes before the cluster. A script error or a CSP violation fails the test."""
    page, errors = await browser.new_page(), []
    page.on("pageerror", errors.append)
    page.on("console", lambda entry: "Content Security" in entry.text and errors.append(entry.text))
    await page.add_init_script(SHORTEN_TIMERS_SCRIPT)
    yield page
    await page.close()
    assert errors == []
