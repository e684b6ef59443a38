from tests.random_graphs.campaign import main

main()
