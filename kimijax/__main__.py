from kimijax.cli import main

main()
