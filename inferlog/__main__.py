from inferlog.pipeline.cli.main import main

main()
