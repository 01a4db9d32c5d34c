"""1,000 agent types that subscribe to the topic type "1000". The first 100 also have "100"."""

from farro import App
from farro_silo.system_grains.benchmark import CounterGrain

app = App()
for index in range(1000):
    topics = ["1000", "100"] if index < 100 else ["1000"]
    app.agent(f"subscriber{index}", topics=topics)(CounterGrain)
