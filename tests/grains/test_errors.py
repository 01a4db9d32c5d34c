import pickle

from farro import AgentError


def test_an_agent_error_carries_the_type_text_and_traceback():
    try:
        raise TimeoutError("late")
    except TimeoutError as cause:
        error = pickle.loads(pickle.dumps(AgentError.from_exception(cause)))
    assert str(error) == "TimeoutError: late"
    assert 'raise TimeoutError("late")' in error.traceback


def test_an_error_that_cannot_be_printed_is_still_reported():
    class UnprintableError(Exception):
        def __str__(self):
            raise RuntimeError

    assert AgentError.from_exception(UnprintableError()).type == "UnprintableError"


def test_an_agent_error_can_always_be_written_as_utf8():
    error = AgentError.from_exception(ValueError("name \udcff"))
    assert error.text.encode() == rb"name \udcff"
    assert error.text.encode() in error.traceback.encode()
