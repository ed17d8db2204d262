from gossipjob.command.main import main

main()
