"""The dashboard, in Chromium. The tests are in one module so that they share one browser."""

import asyncio
import re
from dataclasses import dataclass
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

import farro_autogen
from farro import Agent, App, Ask, handler
from farro.conversation import StartRun
from farro_client.credentials import derive_client_token
from harness.hosted_teams import Script, create_round_robin_team, create_team_with_user_proxy
from harness.support_desk import create_support_app
from harness.web_shop import Add, RunAction

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = '<img src=x onerror="document.title=1"><b>&amp; 你好 #?/%2F+'
SECRET = "a secret of enough length"


@dataclass
class SetText(Ask[None]):
    text: str


@dataclass
class DocumentState:
    text: str = ""
    serial: int = 2**63 - 1


def create_document_app(is_fixed):
    """Return an app whose handler raises until the event `is_fixed` is set."""
    app = App()

    @app.agent("document")
    class Document(Agent[DocumentState]):
        @handler
        async def set_text(self, message: SetText) -> None:
            if not is_fixed.is_set():
                raise ValueError(message.text)
            self.state.text = message.text

    return app


def create_team_app(create_team, script):
    app = App()
    farro_autogen.host(app, "team", lambda key: create_team(script))
    return app


async def open_view(page, cluster, view="", **query):
    await page.goto(f"http://{cluster.silos[0].address}/#/{view}?{urlencode(query)}")


def get_card(page, title):
    return page.get_by_role("region", name=title, exact=True)


async def wait_for_two_polls(page):
    """Wait for two polls. The page has rendered the first by the time it sends the second."""
    for _ in range(2):
        await page.wait_for_event("request", lambda request: request.url.endswith("/v1/cluster"))


async def test_overview_shows_cluster_and_requests_no_other_host(start_cluster, page):
    cluster, requested_hosts = await start_cluster(silos=3), set()
    page.on("request", lambda request: requested_hosts.add(request.url.split("/")[2]))
    slow_call = asyncio.ensure_future(cluster.client.call("scripted/slow", RunAction("sleep", 60)))
    await open_view(page, cluster)
    await expect(page.locator(".ring .arc")).to_have_count(3)
    await expect(get_card(page, "Longest-running turns")).to_contain_text("scripted/slow")
    await expect(get_card(page, "Subscriptions")).to_contain_text("sales")
    await cluster.client.call("counter/hot", Add(1))
    await expect(get_card(page, "Hottest agents")).to_contain_text("counter/hot")
    await expect(page.get_by_role("group", name="Latency")).to_contain_text(re.compile(r"p50 \d"))
    assert requested_hosts == {cluster.silos[0].address}
    slow_call.cancel()


async def test_rates_are_computed_from_deltas_across_missed_sample_and_restart(start_cluster, page):
    await open_view(page, await start_cluster())
    # Each sample is a silo's clock and the counts in its two latency buckets.
    samples = [
        [50, [900, 0]],
        [52, [900, 100]],
        None,  # The silo does not respond.
        [54, [900, 400]],
        [55, [7, 0]],  # The silo has restarted.
        [75, [47, 0]],
    ]
    rates_and_medians = await page.evaluate(
        """async (samples) => {
            const tracker = new (await import("/dashboard/rates.js")).RateTracker();
            const createStats = ([clock, latencies]) => {
                const turns = latencies[0] + latencies[1];
                return {clock, types: {counter: {activations: 1, failures: 0, turns, latencies}}};
            };
            return samples.map((sample) => {
                const silos = [{name: "a", figures: sample && createStats(sample)}];
                const {byType} = tracker.updateMetrics({silos, latency_bounds: [1, 3]});
                const metrics = byType.get("counter");
                return metrics ? [metrics.turnRate, metrics.p50] : null;
            });
        }""",
        samples,
    )
    assert rates_and_medians == [[None, None], [50, 2], None, [150, 2], [None, None], [2, 0.5]]


async def test_markup_is_rendered_as_text_and_dead_letters_are_replayed(start_cluster, page):
    is_fixed = asyncio.Event()
    cluster = await start_cluster(create_document_app(is_fixed), attempts=1)
    await cluster.client.tell(f"document/{MARKUP}", SetText(MARKUP))
    await cluster.client.tell("document/other", SetText("replayed last"))
    await cluster.client.tell("unhosted/a", SetText(MARKUP))
    await open_view(page, cluster, "messages")
    await expect(get_card(page, "Buffered messages")).to_contain_text("unhostedno host1")
    await expect(get_card(page, "Dead letters").locator("tbody tr")).to_have_count(2)
    dead_letter_row = page.get_by_role("row").filter(has_text=f"ValueError: {MARKUP}")
    await dead_letter_row.locator("summary").click()
    await wait_for_two_polls(page)
    await expect(dead_letter_row.locator("pre")).to_be_visible()
    await expect(page.locator("main img, main b")).to_have_count(0)

    is_fixed.set()
    await dead_letter_row.get_by_role("button", name="Replay").click()
    await expect(page.get_by_text("Replayed 1 dead letter.")).to_be_visible()
    await open_view(page, cluster, "type", name="document")
    await get_card(page, "Stored agents").get_by_role("link", name=MARKUP).click()
    await expect(get_card(page, "State")).to_contain_text("<b>&amp; 你好")
    await expect(get_card(page, "State")).to_contain_text(str(2**63 - 1))
    await expect(page.locator("main h1")).to_have_text(f"document / {MARKUP}")
    await expect(page.locator("main img, main b")).to_have_count(0)

    await page.get_by_role("link", name="Messages").click()
    page.once("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Replay all").click()
    await expect(get_card(page, "Dead letters")).to_contain_text("No dead letters.")


async def test_stored_agents_are_paginated_and_searchable_by_keyboard(start_cluster, page):
    cluster = await start_cluster()
    await asyncio.gather(
        *(cluster.client.call(f"counter/{index:02}", Add(1)) for index in range(62))
    )
    await cluster.client.call("scripted/..", RunAction("remind"))
    await open_view(page, cluster, "type", name="counter")
    await page.get_by_role("link", name="Next page").press("Enter")
    await expect(page.locator(".keys a")).to_have_text(["60", "61"])
    await page.keyboard.type("/scripted/..\n")
    await expect(get_card(page, "Reminders")).to_contain_text("later")
    await expect(get_card(page, "Owner")).to_contain_text(cluster.silos[0].address)


async def test_card_is_not_updated_while_its_text_is_selected(start_cluster, page):
    cluster = await start_cluster()
    await cluster.client.call("counter/a", Add(1))
    await open_view(page, cluster, "agent", id="counter/a")
    await page.locator("pre").select_text()
    await cluster.client.call("counter/a", Add(1))
    await wait_for_two_polls(page)
    await wait_for_two_polls(page)
    assert '"total": 1' in await page.evaluate("getSelection().toString()")
    await page.evaluate("getSelection().removeAllRanges()")
    await expect(page.locator("pre")).to_contain_text('"total": 2')


async def test_error_banner_shows_cause_and_clears_after_recovery(start_cluster, page):
    cluster = await start_cluster()
    await open_view(page, cluster, "agent", id="no such type/a")
    await expect(page.locator("#error-banner")).to_contain_text("InvalidMessage")
    await open_view(page, cluster)
    await cluster.stop_silo(cluster.silos[0])
    await expect(page.locator("#error-banner")).to_contain_text("is not responding")
    await cluster.add_silo()
    await expect(page.locator("#connection-status")).to_have_text("Live")
    await expect(page.locator("#error-banner")).to_be_empty()


async def test_question_is_answered_after_token_prompt(start_cluster, page):
    cluster = await start_cluster(
        create_team_app(create_team_with_user_proxy, Script()), secret=SECRET
    )
    await cluster.client.call("team/a", StartRun(MARKUP))
    await open_view(page, cluster, "agent", id="team/a")
    token_input = page.get_by_label("Token", exact=True)
    await token_input.fill("wrong")
    await token_input.press("Enter")
    await expect(page.get_by_text("The cluster rejected that token.")).to_be_visible()
    await token_input.fill(derive_client_token(SECRET))
    await token_input.press("Enter")
    await expect(page.get_by_role("log")).to_contain_text(MARKUP)

    await page.reload()
    answer_input = page.get_by_label("Answer as human")
    await answer_input.fill("<b>DONE</b>")
    await wait_for_two_polls(page)
    await expect(answer_input).to_be_focused()
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_role("log")).to_contain_text("The run ended")
    await expect(page.get_by_text("<b>DONE</b>", exact=True)).to_have_count(1)
    await expect(page.locator("article h3")).to_have_text(
        ["user", "ann", "Question for human", "human"]
    )
    await expect(page.locator("textarea")).to_be_hidden()
    await expect(page.locator("main img, main b")).to_have_count(0)


async def test_streamed_tokens_are_shown_and_retracted_on_failure(start_cluster, page):
    script = Script()
    script.wait_at = 2
    cluster = await start_cluster(create_team_app(create_round_robin_team, script))
    await cluster.client.call("team/a", StartRun("go"))
    await open_view(page, cluster, "agent", id="team/a")
    await expect(page.locator(".token p")).to_have_text("bob")
    script.fail_at = 3
    script.gate.set()
    await expect(page.locator(".failure")).to_contain_text("rate limited")
    await expect(page.locator("article h3")).to_have_text(["user", "ann", "bob"])
    await expect(page.locator(".provisional")).to_have_count(0)


async def test_transcript_resumes_after_crash_without_duplicates(start_cluster, page):
    script = Script()
    script.wait_at = 2
    cluster = await start_cluster(create_team_app(create_round_robin_team, script))
    await cluster.client.call("team/a", StartRun("go"))
    await open_view(page, cluster, "agent", id="team/a")
    await expect(page.locator(".token p")).to_have_text("bob")
    async with page.expect_request(lambda request: "last-event-id" in request.headers):
        await cluster.crash_silo(cluster.silos[0])
        await cluster.add_silo()
    await expect(page.get_by_role("log")).to_contain_text("The run ended")
    expected_speakers = ["user", "ann", "bob", "cy", "ann", "bob"]
    await expect(page.locator("article h3")).to_have_text(expected_speakers)


async def test_native_conversation_shows_typed_question_and_custom_event(start_cluster, page):
    cluster = await start_cluster(create_support_app())
    await cluster.client.call("bot/a", StartRun(f"refund {MARKUP}"))
    await open_view(page, cluster, "agent", id="bot/a")
    answer_input = page.get_by_label("Answer to bot")
    await answer_input.fill("perhaps")
    await answer_input.press("Control+Enter")
    await expect(page.get_by_text("must be yes or no")).to_be_visible()
    await answer_input.fill("yes")
    await answer_input.press("Control+Enter")
    await expect(page.get_by_role("log")).to_contain_text("The run ended")
    # The reply "yes" has the text of the answer, and is not a team's copy of it.
    await expect(page.locator("article h3")).to_have_text(
        ["user", "bot", "Question from bot", "user", "bot"]
    )
    await expect(page.locator(".event")).to_contain_text('Refunded {"order":"<img')
    await expect(page.locator("main img, main b")).to_have_count(0)
