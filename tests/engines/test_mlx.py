from tests.support.rigs import ANY_PROMPT, doctor, rigs, score
from tests.support.servers import proxy


@rigs(["mlx-0.32.2"], rules=ANY_PROMPT)
class TestBehindTheProxy:
    def test_with_no_settings_it_mends_cases_and_breaks_none(self, rig):
        alone = score("mlx alone", rig.url)
        with proxy(rig.url) as front:
            found = score("mlx proxied", front.url)
        assert set(found) < set(alone)
        assert len(found) <= 5

    def test_every_live_case_from_completions(self, rig):
        assert "--source completions" in doctor(rig.url).stdout
        with proxy(rig.url, "--source", "completions") as front:
            assert not score("mlx from completions", front.url)
