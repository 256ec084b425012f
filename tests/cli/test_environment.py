from app.cli.environment import private_home


def test_ray_gets_a_bootstrap_file_and_the_real_home_stays_reachable_and_untouched(tmp_path, monkeypatch):
    real, private = tmp_path / "real", tmp_path / "private"
    (real / ".models").mkdir(parents=True)
    private.mkdir()
    monkeypatch.setenv("HOME", str(real))
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))

    variables = private_home(private)

    assert (variables["HOME"], variables["RAY_USAGE_STATS_ENABLED"]) == (str(private), "0")
    assert (private / "ray_bootstrap_config.yaml").read_text() == "{}"
    assert (private / ".ray/auth_token").stat().st_mode & 0o777 == 0o600
    assert (private / ".models").samefile(real / ".models")
    assert list(real.iterdir()) == [real / ".models"]
