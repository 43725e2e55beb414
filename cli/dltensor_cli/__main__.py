from dltensor_cli.main import main

main()
