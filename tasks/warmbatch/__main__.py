from warmbatch.cli.app import main

main()
