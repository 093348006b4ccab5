from kvtide_service.cli import main

main()
