from types import SimpleNamespace

import pytest

from farro_autogen.teams import snapshots
from farro_autogen.teams.snapshots import Snapshot, SnapshotChunk, SnapshotJournal


@pytest.fixture
def chunks(monkeypatch):
    """The entries of an in-memory replacement for the snapshot journal."""
    chunks = []

    async def read_chunks():
        return chunks

    journal = SimpleNamespace(read=read_chunks, append=chunks.append, clear=chunks.clear)
    monkeypatch.setattr(snapshots, "_JOURNAL", journal)
    return chunks


@pytest.mark.parametrize("content", ["text", "\ud800", b"\xff"], ids=["text", "surrogate", "bytes"])
async def test_sliding_window_is_stored_as_splices_and_compacted(chunks, content):
    journal = await SnapshotJournal.load()
    messages = [{"content": content * 2000, "index": index} for index in range(210)]
    for start in range(200):
        snapshot = Snapshot(team_state={"messages": messages[start : start + 10]})
        journal.append_snapshot(snapshot)
    assert len(chunks) < 100
    assert sum(chunk.text.count('"content"') for chunk in chunks) == 10 + len(chunks) - 1
    assert (await SnapshotJournal.load()).latest_snapshot == snapshot


async def test_diffs_in_the_format_of_release_0_1_are_loaded(chunks):
    chunks += [
        SnapshotChunk('[["set",["crew"],{"thread":[1],"old":0}],', is_last=False),
        SnapshotChunk('["set",["run"],"first"]]', is_last=True),
        SnapshotChunk('[["extend",["crew","thread"],[2]],["drop",["crew","old"]]]', is_last=True),
    ]
    expected_snapshot = Snapshot(team_state={"thread": [1, 2]}, run_id="first")
    assert (await SnapshotJournal.load()).latest_snapshot == expected_snapshot
