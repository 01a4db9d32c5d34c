"""The benchmark's agents as an ordinary app, for silos that a benchmark starts itself."""

from farro import App
from farro_silo.system_grains.benchmark import CounterGrain, EchoGrain

app = App()
app.agent("echo")(EchoGrain)
app.agent("tally")(CounterGrain)
