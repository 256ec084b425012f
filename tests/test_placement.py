from collections import Counter

from app.deployments.placement import rank_replicas
from app.messages import AdapterFiles, ChatPrompt, GenerateRequest, Target

IDLE = dict.fromkeys("wxyz", 0)


def first(adapter=None, said=("Hi",), loads=IDLE):
    target = Target("m", adapter=adapter and AdapterFiles("base", "source", None, adapter))
    chat = ChatPrompt(
        [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]
    )
    return rank_replicas(GenerateRequest(target, chat), loads, slots=16)[0]


def test_an_adapter_and_a_conversation_each_stay_on_one_replica_and_all_are_spread():
    for number in map(str, range(20)):
        assert first(number) == first(number, ["Something else"])
        assert first(said=[number]) == first(said=[number, "An answer", "And then?"])
    for homes in (
        Counter(first(str(n)) for n in range(400)),
        Counter(first(said=[str(n)]) for n in range(400)),
    ):
        assert min(homes[replica] for replica in IDLE) > 70


def test_a_popular_adapter_spills_over_before_its_home_is_full():
    loads = dict(IDLE)
    for number in range(24):
        loads[first("popular", [str(number)], loads)] += 1
        assert max(loads.values()) - min(loads.values()) <= 4
    assert loads[first("popular")] == max(loads.values())


def test_a_replica_that_goes_moves_only_its_own_adapters():
    for number in map(str, range(50)):
        assert first(number) in ("z", first(number, loads=dict.fromkeys("wxy", 0)))
