from jaxgtd.cli import main

main()
