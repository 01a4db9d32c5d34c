import asyncio
import os
import shutil
import subprocess
import sys

import pytest
from scripted_model import ScriptedModel


@pytest.fixture
def run_example(examples_directory, tmp_path):
    """Returns a function that runs an example as a script, and returns its output lines."""

    async def run_example(name, **variables):
        process = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, examples_directory / f"{name}.py"],
            cwd=tmp_path,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert process.returncode == 0, process.stderr
        assert "Traceback" not in process.stderr
        assert not list(tmp_path.iterdir())
        lines = process.stdout.splitlines()
        assert ("scripted" in lines[0]) == (not variables)
        return lines

    return run_example


def parse_speakers(lines):
    return [line.split()[2].strip("()") for line in lines if line.startswith("----------")]


def select_lines(prefix, lines):
    """Returns the lines that start with `prefix`, without it."""
    return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]


async def test_a_round_robin_team_runs_until_the_user_terminates_it(run_example):
    lines = await run_example("dev_team")
    assert parse_speakers(lines) == [
        "user",
        *["product_manager", "engineer", "reviewer", "human"] * 2,
    ]
    assert lines[-3:] == [
        "Ship it. TERMINATE",
        "Stopped: Text 'TERMINATE' mentioned",
        "The scripted model got 6 requests.",
    ]


async def test_a_selector_team_researches_and_revises_an_article(run_example):
    lines = await run_example("article_team")
    assert parse_speakers(lines) == ["user", *["researcher"] * 3, *["writer", "reviewer"] * 2]
    assert select_lines("Farro is the Italian name", lines)
    assert lines[-2:] == [
        "The article: Farro is three wheats: einkorn, emmer and spelt. In a hurry, buy it pearled.",
        "The scripted model got 10 requests.",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
async def test_a_coder_gets_its_answer_from_a_kernel_that_keeps_variables(
    run_example, examples_directory
):
    if not shutil.which("bwrap"):
        subprocess.run(
            [examples_directory.parent / "scripts" / "get-server", "bubblewrap"], check=True
        )
    lines = await run_example("coder")
    assert parse_speakers(lines) == ["user", *["coder", "runner"] * 2, "coder"]
    assert "168 primes" in lines
    assert lines[-2:] == ["The sum is 76127. TERMINATE", "The scripted model got 3 requests."]


async def test_a_support_bot_refunds_once_across_a_closed_tab_and_follows_up(run_example):
    lines = await run_example("support_bot")
    expected_chat = [
        ("user", "Order A-17 arrived damaged. Please refund its 1250 cents."),
        ("assistant", "Your refund is on its way."),
        ("assistant", "Is there anything else that I can do?"),
    ]
    # A reader that connects after a step has ended gets its message, and none of its tokens.
    assert [line for line in select_lines("[browser] ", lines) if not line.startswith("0 ")] == [
        '1 question: Refund {"order":"A-17","cents":1250}',
        "closes the tab, approves, and reconnects after event 1",
        "2 answer: true",
        "3 message: Your refund is on its way.",
        "4 end: completed",
    ]
    assert select_lines("[payments] ", lines) == ["[{'order': 'A-17', 'cents': 1250}]"]
    assert select_lines("[printer] ", lines) == [
        f"alice {role}: {text}" for role, text in expected_chat
    ]
    archived = [line.partition(" ")[2] for line in select_lines("[events.log] ", lines)]
    assert archived == [f"alice {role} {text!r}" for role, text in expected_chat]
    assert lines[-1] == "The scripted model got 2 requests."


async def test_a_classic_chat_on_a_configured_endpoint_survives_a_crash(run_example):
    async with ScriptedModel({"tutor": ["A wheat.", "About emmer."]}) as server:
        lines = await run_example("classic_chat", OPENAI_BASE_URL=server.url, OPENAI_MODEL="small")
    assert select_lines("tutor: ", lines) == ["A wheat.", "About emmer."]
    assert [request["model"] for request in server.requests] == ["small"] * 2
    assert [message["content"] for message in server.requests[1]["messages"][1:]] == [
        "What is emmer?",
        "A wheat.",
        "What did I just ask?",
    ]
