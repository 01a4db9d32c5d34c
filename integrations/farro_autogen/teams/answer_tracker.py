"""Ensures that each stored answer reaches the speaker turn that asked for it.

A question's id is ``{barrier_id} {turn_name}?{suffix}``. The suffix is the question's index in its
turn or, if a tool asks it, its step's key, which doesn't depend on the order of parallel calls.
"""

from farro_autogen.teams.agentchat_compat.team_changes import TeamChanged
from farro_autogen.teams.change_signal import ChangeSignal
from farro_silo.extensions import HostedRun

# Only replayed steps precede the turn that asked, so a turn that takes longer will never start.
_TURN_START_TIMEOUT = 2.0


class AnswerTracker:
    """The questions since the barrier `barrier_id`, and their answers that are still unread."""

    def __init__(self, run: HostedRun, barrier_id: str | None) -> None:
        self._run = run
        self._id_prefix = f"{barrier_id} "
        self._assigned_ids: set[str] = set()
        self._unstarted_turns = {turn_name for turn_name, _ in self._list_unread_answers()}
        self._turn_started = ChangeSignal()

    def format_question_id(self, turn_name: str, suffix: int | str) -> str:
        return f"{self._id_prefix}{turn_name}?{suffix}"

    def assign_tool_question_id(self, turn_name: str, step_key: str) -> str:
        # Release 0.1.0 used an index in a tool too. Its store doesn't say which tool has asked.
        for asking_turn, suffix in self._list_unread_answers():
            question_id = self.format_question_id(asking_turn, suffix)
            is_free = suffix.isdigit() and question_id not in self._assigned_ids
            if asking_turn == turn_name and is_free:
                self._assigned_ids.add(question_id)
                return question_id
        return self.format_question_id(turn_name, step_key)

    async def admit_turn(self, turn_name: str) -> None:
        """Raises `TeamChanged` if `turn_name` would run instead of a turn that has an answer."""
        if turn_name in self._unstarted_turns:
            self._unstarted_turns.remove(turn_name)
            self._turn_started.notify_all()
        elif not await self._turn_started.wait_until(
            lambda: not self._unstarted_turns, _TURN_START_TIMEOUT
        ):
            raise TeamChanged(
                f"the answer can't reach {_get_speaker_path(min(self._unstarted_turns))}: the team "
                f"has changed, and {_get_speaker_path(turn_name)} would speak first"
            )

    def check_delivery(self, turn_name: str | None = None) -> None:
        """Raises `TeamChanged` if `turn_name`, or by default any turn, has an answer left."""
        for asking_turn, _ in self._list_unread_answers():
            if turn_name in (None, asking_turn):
                raise TeamChanged(
                    f"the answer can't reach {_get_speaker_path(asking_turn)}, which didn't ask "
                    "its question again when the run resumed"
                )

    def _list_unread_answers(self) -> list[tuple[str, str]]:
        """Returns the turn's name and the suffix for each, in the order of their questions."""
        return [
            question_id.removeprefix(self._id_prefix).rpartition("?")[::2]
            for question_id in self._run.list_unread_answers()
            if question_id.startswith(self._id_prefix)
        ]


def _get_speaker_path(turn_name: str) -> str:
    return turn_name.rpartition("#")[0]
