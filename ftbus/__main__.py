from ftbus.cli.main import main

main()
