from farro_cli.main import main

main()
