from trl_fused.cli.main import run

run()
