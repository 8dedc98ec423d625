from vnpu.cli.main import main

main()
