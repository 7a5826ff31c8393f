from automed.cli import main

main()
