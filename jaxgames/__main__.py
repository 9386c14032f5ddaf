from jaxgames.cli import main

main()
