from farro import RawMessage
from farro_client import Client
from farro_silo.testing import find_free_port
from harness.polling import wait_until

ADD = RawMessage("Add", {"amount": 1})


async def test_reload_keeps_state_and_recovers_from_code_that_fails_or_hangs(
    start_silo, work_directory
):
    silo = await start_silo("--reload", "--listen", f"127.0.0.1:{find_free_port()}")
    source = (shop := work_directory / "shop.py").read_text()
    async with Client(silo.address) as client:
        assert await client.call("counter/a", ADD) == 1
        shop.write_text(f"{source}\nbroken(")
        await wait_until(lambda: "SyntaxError" in silo.log)
        shop.write_text("import time\nprint('hanging')\ntime.sleep(1000)")
        await wait_until(lambda: "hanging" in silo.log)
        shop.write_text(source.replace("+= message.amount", "+= message.amount * 10"))
        assert await client.call("counter/a", ADD) == 11
    assert await silo.stop() == 0
    assert "Traceback" not in silo.log
