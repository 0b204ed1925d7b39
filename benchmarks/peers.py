def peers():
    return ()
